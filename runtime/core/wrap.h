// Memory that the host lends.
#ifndef FIRT_CORE_WRAP_H
#define FIRT_CORE_WRAP_H

#include "firt.h"

typedef struct firt_loan {
  const firt_layout *layout;
  void *data;
  firt_release_fn *release; // never called if the loan is refused
  void *context;
  firt_stream *producer; // if given, a GPU's memory is ready only in its order
  bool read_only;
} firt_loan;

firt_status firt_tensor_borrow(const firt_loan *loan, firt_tensor **tensor);

#endif
