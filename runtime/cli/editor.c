#include "cli/editor.h"

#include <errno.h>
#include <locale.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

enum { HISTORY_LENGTH = 1000 };

static firt_editor *editor_of(EditLine *terminal) {
  firt_editor *editor = NULL;
  el_get(terminal, EL_CLIENTDATA, &editor);
  return editor;
}

static const char *get_prompt(EditLine *terminal) { return editor_of(terminal)->prompt; }

static bool input_waits(void) {
  return poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 0) > 0;
}

// Keys. Each of these functions has one, so none asks which it was.

static unsigned char complete(EditLine *terminal, int key) {
  (void)key;
  firt_editor *editor = editor_of(terminal);
  const LineInfo *line = el_line(terminal);
  firt_completion completion = {
      .before = line->buffer, .length = (size_t)(line->cursor - line->buffer), .typed_ahead = input_waits()};
  editor->complete(editor->context, &completion);
  if (completion.insertion) return el_insertstr(terminal, completion.insertion) == 0 ? CC_REFRESH : CC_NORM;
  if (!completion.list) return CC_ERROR;
  printf("\n%s\n", completion.list);
  el_set(terminal, EL_REFRESH);
  return CC_NORM;
}

// As a signal, Ctrl-C would be lost if it came between the prompt and the read.
static unsigned char cancel(EditLine *terminal, int key) {
  (void)key;
  const LineInfoW *line = el_wline(terminal);
  editor_of(terminal)->cancelled = line->cursor == line->lastchar;
  if (line->cursor == line->lastchar) return CC_EOF;
  el_cursor(terminal, (int)(line->lastchar - line->cursor)); // so that the next prompt comes below all of it
  el_push(terminal, "\003");
  return CC_CURSOR;
}

static unsigned char leave(EditLine *terminal, int key) {
  (void)key;
  const LineInfoW *line = el_wline(terminal);
  return line->buffer == line->lastchar ? CC_EOF : CC_NORM;
}

// The terminal marks both ends of a paste. Between them, Tab and Enter are text.
static unsigned char paste(EditLine *terminal, int key) {
  (void)key;
  static const wchar_t end[] = L"\033[201~";
  wchar_t text[2] = {0}, previous = 0;
  for (size_t matched = 0; end[matched]; previous = text[0]) {
    if (el_wgetc(terminal, text) != 1) return CC_EOF;
    matched = text[0] == end[matched] ? matched + 1 : text[0] == end[0];
    if (text[0] == L'\n' && previous == L'\r') continue;
    if (!matched) el_winsertstr(terminal, text[0] == L'\r' ? L"\n" : text);
  }
  return CC_REFRESH;
}

// They come after the user's .editrc, whose choice of vi's keys would drop them.
static void bind_keys(EditLine *terminal) {
  // With narrow strings libedit makes copies that it never frees.
  el_wset(terminal, EL_ADDFN, L"fi-complete", L"Complete a name", complete);
  el_wset(terminal, EL_ADDFN, L"fi-cancel", L"Drop the statement", cancel);
  el_wset(terminal, EL_ADDFN, L"fi-leave", L"Leave, if the line is empty", leave);
  el_wset(terminal, EL_ADDFN, L"fi-paste", L"Take a paste", paste);
  el_set(terminal, EL_BIND, "^I", "fi-complete", NULL);
  el_set(terminal, EL_BIND, "^C", "fi-cancel", NULL);
  el_set(terminal, EL_BIND, "-a", "^C", "fi-cancel", NULL);
  el_set(terminal, EL_BIND, "\\e[200~", "fi-paste", NULL);
  el_set(terminal, EL_SETTY, "-d", "-intr", "-inlcr", "-icrnl", NULL);
}

void firt_editor_open(firt_editor *editor) {
  *editor = (firt_editor){0};
  if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO)) return;
  const char *locale = setlocale(LC_CTYPE, ""), *kind = getenv("TERM");
  if (!locale || strcmp(locale, "C") == 0) setlocale(LC_CTYPE, "C.UTF-8"); // or libedit drops all but ASCII
  editor->marks_pastes = kind && *kind && strcmp(kind, "dumb") != 0;
  editor->terminal = el_init("fi", stdin, stdout, stderr);
  if (!editor->terminal) return;
  el_set(editor->terminal, EL_CLIENTDATA, editor);
  el_set(editor->terminal, EL_PROMPT, get_prompt);
  el_set(editor->terminal, EL_EDITOR, "emacs");
  el_set(editor->terminal, EL_SIGNAL, 1);
  el_set(editor->terminal, EL_BIND, "^R", "em-inc-search-prev", NULL);
  el_set(editor->terminal, EL_BIND, "^W", "ed-delete-prev-word", NULL);
  editor->history = history_init();
  if (editor->history) {
    HistEvent event;
    history(editor->history, &event, H_SETSIZE, HISTORY_LENGTH);
    history(editor->history, &event, H_SETUNIQUE, 1);
    el_set(editor->terminal, EL_HIST, history, editor->history);
  }
  el_source(editor->terminal, NULL);
  bind_keys(editor->terminal);
}

void firt_editor_close(firt_editor *editor) {
  if (editor->terminal) el_end(editor->terminal);
  if (editor->history) history_end(editor->history);
  free(editor->buffer);
  *editor = (firt_editor){0};
}

static firt_input read_terminal(firt_editor *editor, const char **line) {
  int length = 0;
  editor->cancelled = false;
  // A Ctrl-D that was typed before the editor took the terminal over arrives as a NUL.
  el_set(editor->terminal, EL_BIND, "^@", input_waits() ? "fi-leave" : "em-set-mark", NULL);
  el_set(editor->terminal, EL_PREP_TERM, 1); // before the prompt shows
  if (editor->marks_pastes) fputs("\033[?2004h", stdout);
  fflush(stdout);
  *line = el_gets(editor->terminal, &length);
  if (!*line && length < 0 && errno == EINTR) editor->cancelled = true;
  if (editor->marks_pastes) fputs("\033[?2004l", stdout);
  fflush(stdout);
  if (editor->cancelled) return FIRT_INPUT_CANCELLED;
  return *line && length > 0 ? FIRT_INPUT_LINE : FIRT_INPUT_ENDED;
}

firt_input firt_editor_read(firt_editor *editor, const char *prompt, const char **line) {
  editor->prompt = prompt;
  if (editor->terminal) return read_terminal(editor, line);
  fputs(prompt, stdout);
  fflush(stdout);
  ssize_t length = getline(&editor->buffer, &editor->capacity, stdin);
  *line = editor->buffer;
  return length > 0 ? FIRT_INPUT_LINE : FIRT_INPUT_ENDED;
}

void firt_editor_remember(firt_editor *editor, const char *statement) {
  HistEvent event;
  if (editor->history && *statement) history(editor->history, &event, H_ENTER, statement);
}
