#include "cli/editor.h"

#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum { HISTORY_LENGTH = 1000 };

static volatile sig_atomic_t cancelled;

static void on_interrupt(int number) { cancelled = number; }

static const char *get_prompt(EditLine *terminal) {
  firt_editor *editor = NULL;
  el_get(terminal, EL_CLIENTDATA, &editor);
  return editor->prompt;
}

void firt_editor_open(firt_editor *editor) {
  *editor = (firt_editor){0};
  if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO)) return;
  setlocale(LC_CTYPE, ""); // or libedit drops all but ASCII
  editor->terminal = el_init("fi", stdin, stdout, stderr);
  if (!editor->terminal) return;
  el_set(editor->terminal, EL_CLIENTDATA, editor);
  el_set(editor->terminal, EL_PROMPT, get_prompt);
  el_set(editor->terminal, EL_EDITOR, "emacs");
  el_set(editor->terminal, EL_SIGNAL, 1);
  editor->history = history_init();
  if (editor->history) {
    HistEvent event;
    history(editor->history, &event, H_SETSIZE, HISTORY_LENGTH);
    history(editor->history, &event, H_SETUNIQUE, 1);
    el_set(editor->terminal, EL_HIST, history, editor->history);
  }
  el_source(editor->terminal, NULL);
}

void firt_editor_close(firt_editor *editor) {
  if (editor->terminal) el_end(editor->terminal);
  if (editor->history) history_end(editor->history);
  free(editor->buffer);
  *editor = (firt_editor){0};
}

static firt_input read_terminal(firt_editor *editor, const char **line) {
  struct sigaction interrupt = {.sa_handler = on_interrupt}, before;
  int length = 0;
  cancelled = 0;
  sigaction(SIGINT, &interrupt, &before);
  *line = el_gets(editor->terminal, &length);
  sigaction(SIGINT, &before, NULL);
  if (cancelled) return FIRT_INPUT_CANCELLED;
  return *line && length > 0 ? FIRT_INPUT_LINE : FIRT_INPUT_ENDED;
}

firt_input firt_editor_read(firt_editor *editor, const char *prompt, const char **line) {
  editor->prompt = prompt;
  if (!editor->terminal) fputs(prompt, stdout);
  fflush(stdout);
  if (editor->terminal) return read_terminal(editor, line);
  ssize_t length = getline(&editor->buffer, &editor->capacity, stdin);
  *line = editor->buffer;
  return length > 0 ? FIRT_INPUT_LINE : FIRT_INPUT_ENDED;
}

void firt_editor_remember(firt_editor *editor, const char *statement) {
  HistEvent event;
  if (editor->history && *statement) history(editor->history, &event, H_ENTER, statement);
}
