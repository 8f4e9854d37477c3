#include "ops/attention/fields.h"

const firt_field firt_fields[] = {FIRT_FIELDS(FIRT_FIELD_ROW)};
