// Lines from stdin, with editing, history and completion where that is a terminal.
#ifndef FIRT_CLI_EDITOR_H
#define FIRT_CLI_EDITOR_H

#include <histedit.h>
#include <stdbool.h>

typedef struct firt_completion {
  const char *before; // the cursor; it has no NUL at its end
  size_t length;
  bool typed_ahead;             // more input is waiting, so the Tab may have been pasted
  const char *insertion, *list; // the answer; each may stay NULL
} firt_completion;

typedef struct firt_editor {
  EditLine *terminal; // NULL for a pipe or a file
  History *history;
  const char *prompt;
  bool marks_pastes, cancelled;
  void (*complete)(void *context, firt_completion *completion);
  void *context;
  char *buffer; // for a pipe or a file
  size_t capacity;
} firt_editor;

typedef enum firt_input { FIRT_INPUT_LINE, FIRT_INPUT_CANCELLED, FIRT_INPUT_ENDED } firt_input;

void firt_editor_open(firt_editor *editor);
void firt_editor_close(firt_editor *editor);

// `*line` may end with a newline, has others if it was pasted or recalled, and lasts until the next call.
// Ctrl-C on a terminal cancels.
firt_input firt_editor_read(firt_editor *editor, const char *prompt, const char **line);
void firt_editor_remember(firt_editor *editor, const char *statement);

#endif
