// Launches a user's kernel: checks its grid, then checks each argument against its parameter's type and packs
// it. A launch allocates nothing, and asks the driver nothing about the kernel.
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "core/core.h"
#include "ops/op.h"
#include "ops/user_kernel/user_kernel.h"

__extension__ typedef __int128 wide; // holds both signed and unsigned 64-bit values

// A value on its way into a parameter, or into a part of one. Its place is put in words only for an error.
typedef struct slot {
  const struct slot *whole;
  const firt_struct_field *field; // or else:
  int number;                     // of the argument or element, from 1
  const firt_type *type;
  const firt_argument *value;
  unsigned char *bytes;
} slot;

static firt_status pack(firt_packing *packing, const slot *slot);

// Errors

static void add_place(firt_text *text, const slot *slot) {
  if (slot->whole) add_place(text, slot->whole);
  if (slot->field)
    firt_text_add(text, ", field %s", slot->field->name);
  else
    firt_text_add(text, slot->whole ? ", element %d" : "argument %d", slot->number);
  firt_text_add(text, " (%.200s)", slot->type->name);
}

static void add_number(firt_text *text, double number) {
  char digits[32];
  (void)snprintf(digits, sizeof digits, "%.15g", number);
  firt_text_add(text, strtod(digits, NULL) == number ? "%.15g" : "%.17g", number);
}

static void add_value(firt_text *text, const firt_argument *value) {
  switch (value->kind) {
  case FIRT_ARGUMENT_NIL: firt_text_add(text, "nil"); break;
  case FIRT_ARGUMENT_BOOLEAN: firt_text_add(text, value->boolean ? "true" : "false"); break;
  case FIRT_ARGUMENT_INTEGER: firt_text_add(text, "%" PRId64, value->integer); break;
  case FIRT_ARGUMENT_NUMBER: add_number(text, value->number); break;
  case FIRT_ARGUMENT_TENSOR:
    firt_text_add(text, "a tensor");
    if (firt_is_handle(value->tensor, FIRT_TENSOR))
      firt_text_add(text, " of %s", firt_dtype_name(value->tensor->layout.dtype));
    break;
  case FIRT_ARGUMENT_TMA_MAP: firt_text_add(text, "a tensor map"); break;
  case FIRT_ARGUMENT_LIST: firt_text_add(text, "a table of %d", value->count); break;
  case FIRT_ARGUMENT_BYTES: firt_text_add(text, "a string of %d bytes", value->count); break;
  case FIRT_ARGUMENT_OTHER: firt_text_add(text, "%s", value->words ? value->words : "something else"); break;
  default: firt_text_add(text, "of no firt_argument_kind"); break;
  }
}

__attribute__((format(printf, 3, 4))) static void explain(const slot *slot, bool shows_value,
                                                          const char *format, ...) {
  char complaint[1024], data[2048];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(complaint, sizeof complaint, format, arguments);
  va_end(arguments);
  firt_text text = firt_text_start(data, sizeof data);
  add_place(&text, slot);
  firt_text_add(&text, shows_value ? " must be %s, but it is " : " %s", complaint);
  if (shows_value) add_value(&text, slot->value);
  firt_set_error("%s", data);
}

// "PLACE must be ..., but it is VALUE", and "PLACE ...".
#define reject(slot, ...) (explain(slot, true, __VA_ARGS__), FIRT_BAD_ARGUMENT)
#define refuse(slot, ...) (explain(slot, false, __VA_ARGS__), FIRT_BAD_ARGUMENT)

// Numbers

// A bit-field is ORed in, since the bytes start as zeros.
static void store_integer(const slot *slot, wide value) {
  if (!slot->field || !slot->field->is_bit_field) {
    memcpy(slot->bytes, &value, slot->type->size);
    return;
  }
  for (size_t i = 0, bit = slot->field->first_bit % CHAR_BIT; i < slot->field->bits; i++, bit++)
    slot->bytes[bit / CHAR_BIT] |= (unsigned char)((value >> i & 1) << bit % CHAR_BIT);
}

static firt_status pack_integer(const slot *slot) {
  size_t bits = slot->field && slot->field->is_bit_field ? slot->field->bits : CHAR_BIT * slot->type->size;
  bool is_signed = slot->type->kind == FIRT_TYPE_SIGNED;
  wide limit = (wide)1 << ((bits < 64 ? bits : 64) - is_signed), least = is_signed ? -limit : 0;
  const firt_argument *given = slot->value;
  bool is_whole = given->kind == FIRT_ARGUMENT_NUMBER && fabs(given->number) <= 0x1p64 &&
                  given->number == trunc(given->number);
  wide value = given->kind == FIRT_ARGUMENT_INTEGER ? given->integer : is_whole ? (wide)given->number : limit;
  if (value < least || value >= limit)
    return reject(slot, "an integer from %" PRId64 " to %" PRIu64, (int64_t)least, (uint64_t)(limit - 1));
  store_integer(slot, value);
  return FIRT_OK;
}

static firt_status pack_bool(const slot *slot) {
  if (slot->value->kind != FIRT_ARGUMENT_BOOLEAN) return reject(slot, "true or false");
  store_integer(slot, slot->value->boolean);
  return FIRT_OK;
}

static firt_status pack_float(const slot *slot) {
  const firt_argument *value = slot->value;
  firt_dtype dtype = slot->type->dtype;
  if (value->kind != FIRT_ARGUMENT_NUMBER && value->kind != FIRT_ARGUMENT_INTEGER)
    return reject(slot, "a number");
  double number = value->kind == FIRT_ARGUMENT_NUMBER ? value->number : (double)value->integer;
  // A cast would turn what is too large into an infinity, or for FP8 into its largest value.
  if (fabs(number) >= FIRT_DTYPES[dtype].too_large && isfinite(number))
    return reject(slot, "a number in the range of %s", firt_dtype_name(dtype));
  union {
    double widest;
    unsigned char bytes[sizeof(double)];
  } element = {0};
  firt_store(dtype, &element, 0, number);
  memcpy(slot->bytes, element.bytes, slot->type->size);
  return FIRT_OK;
}

// Tensors

// Kernels use a 16-bit integer for the bits of either 16-bit float, too.
static bool is_short(const firt_type *type) { return firt_is_integer_type(type) && type->size == 2; }

// An integer type holds the integer dtypes of its width, whatever their sign.
static bool holds(const firt_type *type, firt_dtype dtype) {
  int bits = firt_format_of(dtype)->bits;
  if (is_short(type)) return bits == 16;
  if (!type->dtype || type->dtype == dtype) return true;
  return firt_is_integer(type->dtype) && firt_is_integer(dtype) && firt_format_of(type->dtype)->bits == bits;
}

static firt_status reject_pointer(const slot *slot) {
  const firt_type *inner = slot->type->inner;
  if (!inner->dtype) return reject(slot, "a tensor or nil");
  unsigned held = 0;
  FIRT_EACH_DTYPE(dtype) held |= holds(inner, dtype) ? FIRT_DTYPE_BIT(dtype) : 0;
  return reject(slot, "a tensor of %s, or nil", firt_list_dtypes(held).text);
}

static firt_status use(firt_packing *packing, const slot *slot, firt_tensor *tensor, bool written) {
  if (tensor->layout.device != packing->device)
    return refuse(slot, "is on %s, but the kernel is on %s", firt_device_name(tensor->layout.device),
                  firt_device_name(packing->device));
  packing->uses[packing->use_count++] = (firt_use){tensor, written};
  return FIRT_OK;
}

// The last error was worded for a value with no name, and so starts with a blank.
static firt_status refuse_handle(const slot *slot) { return refuse(slot, "%s", firt_last_error() + 1); }

static firt_status pack_pointer(firt_packing *packing, const slot *slot) {
  if (slot->value->kind == FIRT_ARGUMENT_NIL) return FIRT_OK;
  if (slot->value->kind != FIRT_ARGUMENT_TENSOR) return reject_pointer(slot);
  const firt_type *inner = slot->type->inner;
  firt_tensor *tensor = slot->value->tensor;
  if ((inner->is_const ? firt_check_handle("", tensor, FIRT_TENSOR) : firt_check_writable("", tensor)) !=
      FIRT_OK)
    return refuse_handle(slot);
  const firt_layout *layout = &tensor->layout;
  if (!holds(inner, layout->dtype)) return reject_pointer(slot);
  if (!packing->strided && !firt_tensor_is_dense(tensor))
    return refuse(slot,
                  "must be dense, but it has shape %s and strides %s; pass a clone, or say strided = true if "
                  "the kernel follows the strides",
                  firt_format_shape(layout->dims, layout->shape).text,
                  firt_format_shape(layout->dims, layout->strides).text);
  size_t excess = (uintptr_t)tensor->data & (inner->alignment - 1);
  if (excess)
    return refuse(slot, "must be aligned to %zu bytes, but the tensor starts %zu past that", inner->alignment,
                  excess);
  memcpy(slot->bytes, (const void *)&tensor->data, sizeof tensor->data);
  return use(packing, slot, tensor, !inner->is_const);
}

// NVRTC cannot compile <cuda.h>, so users declare the type under any name. Its size and place tell.
static bool takes_tensor_map(const slot *slot) {
  const struct slot *top = slot;
  while (top->whole) top = top->whole;
  return slot->type->size == FIRT_TMA_BYTES && top->type->alignment >= FIRT_TMA_ALIGNMENT &&
         (slot->bytes - top->bytes) % FIRT_TMA_ALIGNMENT == 0;
}

// A map does not say whether the kernel loads or stores through it.
static firt_status pack_tensor_map(firt_packing *packing, const slot *slot) {
  const firt_tma_map *map = slot->value->map;
  if (!takes_tensor_map(slot))
    return refuse(slot, "cannot take a tensor map, which has %d bytes and is aligned to %d", FIRT_TMA_BYTES,
                  FIRT_TMA_ALIGNMENT);
  if (firt_check_handle("", map, FIRT_TMA_MAP) != FIRT_OK) return refuse_handle(slot);
  memcpy(slot->bytes, map->bytes, sizeof map->bytes);
  return use(packing, slot, map->tensor, map->writable);
}

// Arrays and structs

static firt_status pack_array(firt_packing *packing, const slot *array) {
  const firt_type *type = array->type;
  const firt_argument *list = array->value, nil = {0};
  bool may_be_short = type->inner->kind == FIRT_TYPE_POINTER; // a Lua table cannot end with nil
  if (list->count > type->count || (list->count < type->count && !may_be_short))
    return reject(array, "a table of %d", type->count);
  for (int i = 0; i < type->count; i++) {
    slot element = {.whole = array,
                    .number = i + 1,
                    .type = type->inner,
                    .value = i < list->count ? &list->items[i] : &nil,
                    .bytes = array->bytes + (size_t)i * type->inner->size};
    if (element.value->name)
      return refuse(array, "is an array, so it has no field '%.64s'", element.value->name);
    FIRT_TRY(pack(packing, &element));
  }
  return FIRT_OK;
}

static firt_status refuse_field(const slot *slot, const char *complaint, const char *name) {
  char data[512];
  firt_text names = firt_text_start(data, sizeof data);
  for (int i = 0; i < slot->type->count; i++)
    firt_text_add(&names, "%s%s", i ? ", " : "", slot->type->fields[i].name);
  return refuse(slot, "%s '%.64s'; its fields are %s", complaint, name, data);
}

// A field that is given, and that shares memory with field `index`, as in a union.
static const firt_struct_field *rival(const firt_type *type, const firt_argument *const *given, int index) {
  const firt_struct_field *field = &type->fields[index];
  for (int i = 0; i < type->count; i++) {
    const firt_struct_field *other = &type->fields[i];
    if (given[i] && i != index && other->first_bit < field->first_bit + field->bits &&
        field->first_bit < other->first_bit + other->bits)
      return other;
  }
  return NULL;
}

static bool has_union(const firt_type *type) {
  for (const firt_struct_field *field = type->fields + 1; field < type->fields + type->count; field++)
    if (field->first_bit < field[-1].first_bit + field[-1].bits) return true;
  return false;
}

// As in C, a union takes its first field.
static firt_status match_by_position(const slot *slot, const firt_argument **given) {
  const firt_type *type = slot->type;
  bool overlaps = has_union(type);
  int taken = 0;
  for (int i = 0; i < type->count && taken < slot->value->count; i++)
    if (!overlaps || !rival(type, given, i)) given[i] = &slot->value->items[taken++];
  return taken < slot->value->count ? reject(slot, "a table of %d", taken) : FIRT_OK;
}

static firt_status match_by_name(const slot *slot, const firt_argument **given) {
  const firt_type *type = slot->type;
  bool overlaps = has_union(type);
  for (const firt_argument *item = slot->value->items; item < slot->value->items + slot->value->count;
       item++) {
    int i = type->count - 1; // a struct's own field hides its base's
    while (i >= 0 && (*item->name != *type->fields[i].name || strcmp(item->name, type->fields[i].name) != 0))
      i--;
    if (i < 0) return refuse_field(slot, "has no field", item->name);
    const firt_struct_field *other = given[i] ? &type->fields[i] : overlaps ? rival(type, given, i) : NULL;
    if (other) return refuse(slot, "is given both %s and %s, which share memory", other->name, item->name);
    given[i] = item;
  }
  return FIRT_OK;
}

static firt_status match(const slot *slot, const firt_argument **given) {
  int named = 0;
  for (int i = 0; i < slot->value->count; i++) named += slot->value->items[i].name != NULL;
  if (named == 0) return match_by_position(slot, given);
  if (named == slot->value->count) return match_by_name(slot, given);
  return refuse(slot, "must have its fields all in order or all by name, but it has both");
}

// In Lua a nil field is no field, so a pointer that is left out is null. Any other is an error.
static firt_status pack_struct(firt_packing *packing, const slot *whole) {
  const firt_type *type = whole->type;
  const firt_argument *given[type->count + 1];
  memset((void *)given, 0, sizeof given);
  FIRT_TRY(match(whole, given));
  for (int i = 0; i < type->count; i++) {
    const firt_struct_field *field = &type->fields[i];
    slot part = {.whole = whole,
                 .field = field,
                 .type = &field->type,
                 .value = given[i],
                 .bytes = whole->bytes + field->first_bit / CHAR_BIT};
    if (given[i])
      FIRT_TRY(pack(packing, &part));
    else if (field->type.kind != FIRT_TYPE_POINTER && !rival(type, given, i))
      return refuse_field(whole, "lacks its field", field->name);
  }
  return FIRT_OK;
}

static firt_status pack_aggregate(firt_packing *packing, const slot *slot) {
  const firt_type *type = slot->type;
  const firt_argument *value = slot->value;
  if (value->kind == FIRT_ARGUMENT_TMA_MAP) return pack_tensor_map(packing, slot);
  if (value->kind == FIRT_ARGUMENT_BYTES && value->bytes && (size_t)value->count == type->size) {
    memcpy(slot->bytes, value->bytes, type->size);
    return FIRT_OK;
  }
  if (type->kind == FIRT_TYPE_TENSOR_MAP) return reject(slot, "a tensor map");
  if (type->kind != FIRT_TYPE_ARRAY && type->kind != FIRT_TYPE_STRUCT)
    return reject(slot, "a string of its %zu bytes", type->size);
  if (value->kind != FIRT_ARGUMENT_LIST || value->count < 0 || (value->count > 0 && !value->items))
    return reject(slot, "a table, or a string of its %zu bytes", type->size);
  return type->kind == FIRT_TYPE_ARRAY ? pack_array(packing, slot) : pack_struct(packing, slot);
}

static firt_status pack(firt_packing *packing, const slot *slot) {
  switch (slot->type->kind) {
  case FIRT_TYPE_BOOL: return pack_bool(slot);
  case FIRT_TYPE_SIGNED:
  case FIRT_TYPE_UNSIGNED: return pack_integer(slot);
  case FIRT_TYPE_FLOAT: return pack_float(slot);
  case FIRT_TYPE_POINTER: return pack_pointer(packing, slot);
  default: return pack_aggregate(packing, slot);
  }
}

firt_status firt_pack_arguments(const firt_signature *signature, const firt_argument *arguments,
                                firt_packing *packing) {
  unsigned char *bytes = memset(packing->bytes, 0, signature->bytes);
  for (int i = 0; i < signature->count; i++) {
    slot slot = {.number = i + 1, .type = &signature->parameters[i], .value = &arguments[i], .bytes = bytes};
    FIRT_TRY(pack(packing, &slot));
    packing->parameters[i] = bytes;
    bytes += slot.type->size;
  }
  return FIRT_OK;
}

// The launch

enum { AXES = 3, LARGEST_CLUSTER = 16 };

static firt_status read_sizes(const char *name, const int64_t *given, const int64_t *most, unsigned *sizes) {
  for (int axis = 0; axis < AXES; axis++) {
    if (given[axis] < 0 || given[axis] > most[axis])
      return firt_refuse("%s has %" PRId64 " in %c, but can have at most %" PRId64, name, given[axis],
                         "xyz"[axis], most[axis]);
    sizes[axis] = given[axis] ? (unsigned)given[axis] : 1;
  }
  return FIRT_OK;
}

static unsigned product(const unsigned *sizes) { return sizes[0] * sizes[1] * sizes[2]; }

static firt_status read_block(const firt_build *build, const firt_launch_options *options,
                              firt_geometry *geometry) {
  FIRT_TRY(read_sizes("block", options->block, (const int64_t[]){1024, 1024, 64}, geometry->block));
  unsigned threads = options->block[0] ? product(geometry->block) : 0;
  if (threads < 1 || threads > (unsigned)build->most_threads)
    return firt_refuse("block has %u threads, but this kernel can have 1 to %d", threads,
                       build->most_threads);
  if (options->shared < 0 || options->shared > build->most_shared)
    return firt_refuse("shared is %" PRId64 ", but this kernel can have 0 to %d bytes beside its static %d",
                       options->shared, build->most_shared, build->info.shared);
  geometry->shared = (unsigned)options->shared;
  return FIRT_OK;
}

// A size that the kernel fixes needs no launch attribute, but the grid must still suit it.
static firt_status read_cluster(const firt_build *build, const firt_launch_options *options,
                                firt_geometry *geometry) {
  static const int64_t most[AXES] = {LARGEST_CLUSTER, LARGEST_CLUSTER, LARGEST_CLUSTER};
  const int *fixed = build->fixed_cluster;
  bool given = options->cluster[0] || options->cluster[1] || options->cluster[2];
  if (!given && !fixed[0]) return FIRT_OK;
  unsigned sizes[AXES];
  FIRT_TRY(read_sizes("cluster", options->cluster, most, sizes));
  if (product(sizes) > LARGEST_CLUSTER)
    return firt_refuse("cluster has %u blocks, but can have at most %d", product(sizes), LARGEST_CLUSTER);
  for (int axis = 0; axis < AXES; axis++) {
    unsigned size = fixed[axis] ? (unsigned)fixed[axis] : sizes[axis];
    if (given && size != sizes[axis])
      return firt_refuse("cluster has %u in %c, but the kernel's __cluster_dims__ has %u", sizes[axis],
                         "xyz"[axis], size);
    if (geometry->grid[axis] % size != 0)
      return firt_refuse("grid has %u in %c, which is no multiple of the cluster's %u", geometry->grid[axis],
                         "xyz"[axis], size);
    if (!fixed[0]) geometry->cluster[axis] = size;
  }
  return FIRT_OK;
}

static firt_status check_count(const firt_build *build, int count) {
  const firt_signature *signature = &build->signature;
  if (count == signature->count) return FIRT_OK;
  if (count >= 0 && count < signature->count)
    return firt_refuse("argument %d (%s) is missing: %s takes %d arguments, but got %d", count + 1,
                       signature->parameters[count].name, build->info.signature, signature->count, count);
  return firt_refuse("%s takes %d argument%s, but got %d", build->info.signature, signature->count,
                     signature->count == 1 ? "" : "s", count);
}

static firt_status refuse_to_run(const firt_user_kernel *kernel, const firt_build *build) {
  const char *name = kernel->source.name;
  if (kernel->device == FIRT_CPU)
    return firt_fail(FIRT_UNSUPPORTED, "%s is a CUDA kernel, which the CPU cannot run; it needs a GPU", name);
  return firt_fail(FIRT_UNSUPPORTED, "%s was compiled for %s, which %s cannot run; leave out arch", name,
                   build->info.target, firt_device_name(kernel->device));
}

// A kernel that cannot run is refused last, so that a machine with no GPU finds a script's other mistakes.
firt_status firt_user_kernel_launch(firt_user_kernel *kernel, const firt_launch_options *options,
                                    const firt_argument *arguments, int count, firt_stream *stream) {
  firt_build *build = NULL;
  firt_launch_options given;
  FIRT_TRY(firt_current_build(kernel, &build));
  FIRT_TRY(firt_read_options("options", options, &given, sizeof given));
  firt_geometry geometry = {.pdl = given.pdl};
  FIRT_TRY(
      read_sizes("grid", given.grid, (const int64_t[]){INT32_MAX, UINT16_MAX, UINT16_MAX}, geometry.grid));
  if (given.grid[0] == 0) geometry.grid[0] = 0;
  FIRT_TRY(read_block(build, &given, &geometry));
  FIRT_TRY(read_cluster(build, &given, &geometry));
  FIRT_TRY(check_count(build, count));
  if (count > 0) FIRT_REQUIRE(arguments);

  // FIRT_PARAMETER_BYTES bounds all three.
  unsigned char bytes[build->signature.bytes + 1];
  void *parameters[count + 1];
  firt_use uses[build->signature.bytes / sizeof(void *) + 1];
  firt_packing packing = {.device = kernel->device,
                          .strided = given.strided != 0,
                          .bytes = bytes,
                          .parameters = parameters,
                          .uses = uses};
  FIRT_TRY(firt_pack_arguments(&build->signature, arguments, &packing));

  if (!build->loaded) return refuse_to_run(kernel, build);
  FIRT_TRY(firt_stream_check(stream, kernel->device));
  FIRT_TRY(firt_queue_uses(stream, uses, packing.use_count));
  firt_note_unknown_writes(stream); // it may follow pointers that it reads from memory
  return firt_kernel_launch_any(build->loaded, &geometry, parameters, stream);
}
