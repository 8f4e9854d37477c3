// Lines from stdin, with editing and history where that is a terminal.
#ifndef FIRT_CLI_EDITOR_H
#define FIRT_CLI_EDITOR_H

#include <histedit.h>

typedef struct firt_editor {
  EditLine *terminal; // NULL for a pipe or a file
  History *history;
  const char *prompt;
  char *buffer; // for a pipe or a file
  size_t capacity;
} firt_editor;

typedef enum firt_input { FIRT_INPUT_LINE, FIRT_INPUT_CANCELLED, FIRT_INPUT_ENDED } firt_input;

void firt_editor_open(firt_editor *editor);
void firt_editor_close(firt_editor *editor);

// `*line` may end with a newline, and lasts until the next call. Ctrl-C on a terminal cancels.
firt_input firt_editor_read(firt_editor *editor, const char *prompt, const char **line);
void firt_editor_remember(firt_editor *editor, const char *statement);

#endif
