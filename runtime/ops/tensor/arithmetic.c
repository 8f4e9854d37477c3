// The operators and elementwise functions of tensors, a row of a table for each. Operands are first converted
// to the working dtype: their promoted one, or f32 for a narrower float.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/activations.h"
#include "ops/tensor/elementwise.h"
#include "tensor/floor.h"

// Those of three operands have calls of their own.
enum { WHERE = FIRT_FN_GE + 1, CLAMP, MOST_TERMS = 3 };

typedef enum result_rule {
  NUMERIC,  // bool becomes i32
  FLOATING, // integers and bool become f32
  PROMOTED,
  TRUTH, // the result is bool
} result_rule;

static double reciprocal_root(double x) { return 1 / sqrt(x); }

static const struct {
  char function[16]; // in kernels/tensor/operators.cuh
  int operands;
  result_rule rule;
  double (*reference)(double); // of floats, unless apply_to_floats() has it
} OPERATORS[] = {
    [FIRT_ADD] = {"add", 2, NUMERIC, NULL},
    [FIRT_SUBTRACT] = {"subtract", 2, NUMERIC, NULL},
    [FIRT_MULTIPLY] = {"multiply", 2, NUMERIC, NULL},
    [FIRT_DIVIDE] = {"divide", 2, FLOATING, NULL},
    [FIRT_POWER] = {"power", 2, FLOATING, NULL},
    [FIRT_FLOOR_DIVIDE] = {"floor_divide", 2, NUMERIC, NULL},
    [FIRT_MODULO] = {"modulo", 2, NUMERIC, NULL},
    [FIRT_NEGATE] = {"negate", 1, NUMERIC, NULL},
    [FIRT_ABSOLUTE] = {"absolute", 1, NUMERIC, fabs},
    [FIRT_FN_EXP] = {"exp", 1, FLOATING, exp},
    [FIRT_FN_LOG] = {"log", 1, FLOATING, log},
    [FIRT_FN_LOG2] = {"log2", 1, FLOATING, log2},
    [FIRT_FN_SQRT] = {"sqrt", 1, FLOATING, sqrt},
    [FIRT_FN_RSQRT] = {"rsqrt", 1, FLOATING, reciprocal_root},
    [FIRT_FN_TANH] = {"tanh", 1, FLOATING, tanh},
    [FIRT_FN_SIGMOID] = {"sigmoid", 1, FLOATING, firt_sigmoid},
    [FIRT_FN_SILU] = {"silu", 1, FLOATING, firt_silu},
    [FIRT_FN_GELU] = {"gelu", 1, FLOATING, firt_gelu},
    [FIRT_FN_GELU_TANH] = {"gelu_tanh", 1, FLOATING, firt_gelu_tanh},
    [FIRT_FN_RELU] = {"relu", 1, PROMOTED, NULL},
    [FIRT_FN_FLOOR] = {"round_down", 1, PROMOTED, floor},
    [FIRT_FN_ROUND] = {"round_to_even", 1, PROMOTED, nearbyint},
    [FIRT_FN_MAXIMUM] = {"maximum", 2, PROMOTED, NULL},
    [FIRT_FN_MINIMUM] = {"minimum", 2, PROMOTED, NULL},
    [FIRT_FN_ISNAN] = {"is_nan", 1, TRUTH, NULL},
    [FIRT_FN_ISFINITE] = {"is_finite", 1, TRUTH, NULL},
    [FIRT_FN_EQ] = {"eq", 2, TRUTH, NULL},
    [FIRT_FN_NE] = {"ne", 2, TRUTH, NULL},
    [FIRT_FN_LT] = {"lt", 2, TRUTH, NULL},
    [FIRT_FN_LE] = {"le", 2, TRUTH, NULL},
    [FIRT_FN_GT] = {"gt", 2, TRUTH, NULL},
    [FIRT_FN_GE] = {"ge", 2, TRUTH, NULL},
    [WHERE] = {"where", 3, PROMOTED, NULL},
    [CLAMP] = {"clamp", 3, PROMOTED, NULL},
};

typedef struct arithmetic {
  int op;
  firt_dtype working;
  firt_term terms[MOST_TERMS];
  firt_tensor *out;
} arithmetic;

// The reference

// The cases that only compare and choose, and so read the same for floats and integers.
#define LARGER(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define SMALLER(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define CHOICES(a, b, c)                                                                                     \
  case FIRT_FN_RELU: return LARGER(a, 0);                                                                    \
  case FIRT_FN_MAXIMUM: return LARGER(a, b);                                                                 \
  case FIRT_FN_MINIMUM: return SMALLER(a, b);                                                                \
  case CLAMP: return SMALLER(LARGER(a, b), c);                                                               \
  case WHERE: return (a) != 0 ? (b) : (c);                                                                   \
  case FIRT_FN_EQ: return (a) == (b);                                                                        \
  case FIRT_FN_NE: return (a) != (b);                                                                        \
  case FIRT_FN_LT: return (a) < (b);                                                                         \
  case FIRT_FN_LE: return (a) <= (b);                                                                        \
  case FIRT_FN_GT: return (a) > (b);                                                                         \
  case FIRT_FN_GE: return (a) >= (b)

static double apply_to_floats(int op, double a, double b, double c) {
  switch (op) {
    CHOICES(a, b, c);
  case FIRT_ADD: return a + b;
  case FIRT_SUBTRACT: return a - b;
  case FIRT_MULTIPLY: return a * b;
  case FIRT_DIVIDE: return a / b;
  case FIRT_POWER: return pow(a, b);
  case FIRT_FLOOR_DIVIDE: return floor(a / b);
  case FIRT_MODULO: return firt_floor_fmod(a, b);
  case FIRT_NEGATE: return -a;
  case FIRT_FN_ISNAN: return isnan(a) != 0;
  case FIRT_FN_ISFINITE: return isfinite(a) != 0;
  default: return OPERATORS[op].reference(a);
  }
}

// Only the low bytes of the result count.
static firt_any_integer apply_to_integers(int op, firt_any_integer a, firt_any_integer b,
                                          firt_any_integer c) {
  bool is_signed = a < 0 || b < 0; // and so neither is a u64
  switch (op) {
    CHOICES(a, b, c);
  case FIRT_ADD: return a + b;
  case FIRT_SUBTRACT: return a - b;
  case FIRT_MULTIPLY: return (firt_any_integer)(int64_t)a * (int64_t)b;
  case FIRT_FLOOR_DIVIDE: return is_signed || !b ? firt_floor_quotient((int64_t)a, (int64_t)b) : a / b;
  case FIRT_MODULO: return is_signed || !b ? firt_floor_remainder((int64_t)a, (int64_t)b) : a % b;
  case FIRT_NEGATE: return -a;
  case FIRT_ABSOLUTE: return a < 0 ? -a : a;
  case FIRT_FN_ISNAN: return false;
  case FIRT_FN_ISFINITE: return true;
  default: return a;
  }
}

static const void *address_of(const firt_term *term, int64_t offset) {
  return term->tensor ? term->data + offset * firt_dtype_size(term->dtype) : (const void *)&term->bits;
}

static double read_float(const firt_term *term, int64_t offset, firt_dtype working) {
  double wide = 0;
  float narrow = 0;
  firt_convert_element(working, working == FIRT_F64 ? (void *)&wide : &narrow, term->dtype,
                       address_of(term, offset));
  return working == FIRT_F64 ? wide : narrow;
}

static void write_element(const arithmetic *work, int64_t offset, const int64_t *offsets) {
  firt_dtype dtype = work->out->layout.dtype;
  const firt_term *terms = work->terms;
  int count = OPERATORS[work->op].operands;
  if (firt_is_floating(work->working)) {
    double x[MOST_TERMS] = {0};
    for (int i = 0; i < count; i++) x[i] = read_float(&terms[i], offsets[i], work->working);
    firt_store(dtype, work->out->data, offset, apply_to_floats(work->op, x[0], x[1], x[2]));
  } else {
    firt_any_integer x[MOST_TERMS] = {0};
    for (int i = 0; i < count; i++) x[i] = firt_integer_of(terms[i].dtype, address_of(&terms[i], offsets[i]));
    uint64_t whole = (uint64_t)apply_to_integers(work->op, x[0], x[1], x[2]);
    memcpy(work->out->data + offset * firt_dtype_size(dtype), &whole, (size_t)firt_dtype_size(dtype));
  }
}

// Every walk of `out` takes its elements in the same order.
static firt_walk walk_of(const firt_tensor *out, const firt_term *term) {
  firt_layout layout = out->layout;
  memcpy(layout.strides, term->strides, sizeof layout.strides);
  return firt_walk_of(&out->layout, &layout);
}

static firt_status arithmetic_reference(const void *arguments) {
  const arithmetic *work = arguments;
  int count = OPERATORS[work->op].operands;
  firt_walk walks[MOST_TERMS];
  for (int i = 0; i < count; i++) walks[i] = walk_of(work->out, &work->terms[i]);
  for (int64_t n = 0, elements = firt_tensor_count(work->out); n < elements; n++) {
    firt_offsets at = {0};
    int64_t offsets[MOST_TERMS] = {0};
    for (int i = 0; i < count; i++) {
      at = firt_walk_to(&walks[i], n);
      offsets[i] = at.b;
    }
    write_element(work, at.a, offsets);
  }
  return FIRT_OK;
}

// The launch

static firt_status launch_arithmetic(const firt_op *op, const arithmetic *work) {
  static const char *const lists[] = {"", "a", "a, b", "a, b, c"};
  const char *function = OPERATORS[work->op].function;
  int count = OPERATORS[work->op].operands;
  if (firt_dtype_size(work->out->layout.dtype) <= 2)
    function = work->op == FIRT_FN_LOG ? "rough_log" : work->op == FIRT_FN_LOG2 ? "rough_log2" : function;
  char expression[96], kernel[32];
  (void)snprintf(expression, sizeof expression, "operators::%s<%s>(%s)", function,
                 firt_element_type(work->working), lists[count]);
  stpcpy(stpcpy(kernel, work->op > FIRT_ABSOLUTE ? "map_" : ""), function); // CUDA has its own exp
  firt_elementwise map = {kernel, "tensor/operators.cuh", expression, work->terms, count, .out = work->out};
  return firt_launch_elementwise(op, &map);
}

// The checks

// FP8 results are for a caller who asks for them, by `out`.
static firt_dtype operand_dtype(result_rule rule, firt_dtype promoted, const firt_tensor *out) {
  if (firt_is_fp8(promoted) && !(out && out->layout.dtype == promoted)) return FIRT_F32;
  if (firt_is_floating(promoted)) return promoted;
  if (rule == FLOATING) return FIRT_F32;
  return rule == NUMERIC && promoted == FIRT_BOOL ? FIRT_I32 : promoted;
}

// A comparison has an answer even if the tensor could not hold the integer. f64 keeps a u64 above all that
// are negative.
static firt_dtype widen_to_compare(firt_dtype dtype, const firt_value *operand) {
  if (operand->kind != FIRT_VALUE_INTEGER || firt_is_floating(dtype) ||
      firt_dtype_holds(dtype, operand->integer))
    return dtype;
  return dtype == FIRT_U64 ? FIRT_F64 : FIRT_I64;
}

static firt_status check_integer(const firt_map_input *input, firt_dtype result) {
  const firt_value *operand = &input->value;
  if (operand->kind != FIRT_VALUE_INTEGER || firt_is_floating(result) ||
      firt_dtype_holds(result, operand->integer))
    return FIRT_OK;
  return firt_refuse("%s is %" PRId64 ", which %s cannot hold; convert the tensor to a wider dtype",
                     input->name, operand->integer, firt_dtype_name(result));
}

static firt_status check_divisor(const firt_value *divisor, firt_dtype result) {
  bool is_zero = (divisor->kind == FIRT_VALUE_INTEGER && divisor->integer == 0) ||
                 (divisor->kind == FIRT_VALUE_BOOLEAN && !divisor->boolean);
  if (!is_zero || firt_is_floating(result)) return FIRT_OK;
  return firt_refuse("the right operand is 0, but %s can be divided only by another integer, or by a float",
                     firt_dtype_name(result));
}

// Their common dtype is f64, in which neighbouring integers past 2^53 are equal.
static firt_status check_comparable(const firt_map_input *inputs) {
  for (int i = 0; i < 2; i++) {
    const firt_value *a = &inputs[i].value, *b = &inputs[1 - i].value;
    if (a->kind == FIRT_VALUE_TENSOR && b->kind == FIRT_VALUE_TENSOR && a->tensor->layout.dtype == FIRT_U64 &&
        b->tensor->layout.dtype == FIRT_I64)
      return firt_refuse("no dtype holds both u64 and i64, so convert one of them to compare the two");
  }
  return FIRT_OK;
}

// An op that only chooses among its operands passes on the bases of their LSEs. An operand that overlaps the
// result is the result, which is the op's first use.
static firt_status run(firt_op *op, const arithmetic *work) {
  int which = work->op, count = 0;
  bool chooses = which == WHERE || which == CLAMP || which == FIRT_FN_MAXIMUM || which == FIRT_FN_MINIMUM ||
                 which == FIRT_FN_RELU;
  const firt_tensor *others[MOST_TERMS];
  for (int i = which == WHERE; chooses && i < OPERATORS[which].operands; i++) {
    const firt_tensor *operand = work->terms[i].tensor;
    if (operand && firt_tensors_overlap(operand, work->out))
      op->uses[0].written = FIRT_KEEPS_BASES;
    else if (operand)
      others[count++] = operand;
  }
  FIRT_TRY(FIRT_DISPATCH_OP(op, work, arithmetic_reference, launch_arithmetic));
  for (int i = 0; i < count; i++) FIRT_TRY(firt_note_gather_more(op->stream, work->out, others[i]));
  return firt_op_end(op, FIRT_OK);
}

static firt_status apply(int which, const firt_map_input *inputs, int count, firt_stream *stream,
                         firt_tensor **out) {
  static const char *const names[MOST_TERMS] = {"a", "b", "c"};
  FIRT_REQUIRE(out);
  result_rule rule = OPERATORS[which].rule;
  firt_broadcast common;
  FIRT_TRY(firt_broadcast_inputs(inputs, count, &common));
  if (!common.first_name) return firt_refuse("no operand is a tensor, but one must be");
  FIRT_TRY(firt_check_optional("out", *out, FIRT_TENSOR));
  if (rule == TRUTH && count == 2) FIRT_TRY(check_comparable(inputs));
  firt_dtype dtype = operand_dtype(rule, common.result.dtype, *out);
  if (which == WHERE && dtype == FIRT_I32 && common.dtypes == FIRT_DTYPE_BIT(FIRT_BOOL))
    dtype = FIRT_I64; // no tensor says how wide the integers are
  for (int i = 0; i < count; i++) {
    if (rule == TRUTH) dtype = widen_to_compare(dtype, &inputs[i].value);
    FIRT_TRY(check_integer(&inputs[i], dtype));
  }
  if (which == FIRT_FLOOR_DIVIDE || which == FIRT_MODULO)
    FIRT_TRY(check_divisor(&inputs[count - 1].value, dtype));
  common.result.dtype = rule == TRUTH ? FIRT_BOOL : dtype;
  FIRT_BEGIN_OP(op, common.result.device, stream, true);
  FIRT_TRY(firt_prepare_out(&op, &common, inputs, count, out));
  arithmetic work = {.op = which, .working = firt_working_dtype(dtype), .out = *out};
  for (int i = 0; i < count; i++) {
    // A number is compared as the tensor would hold it, so that a tensor of 0.1 equals 0.1.
    firt_term *term = &work.terms[i];
    *term = firt_term_of(&inputs[i], &work.out->layout, rule == TRUTH ? dtype : work.working);
    term->name = names[i];
    if (term->tensor) continue;
    uint64_t held = term->bits;
    firt_convert_element(work.working, &term->bits, term->dtype, &held);
    term->dtype = work.working;
  }
  if (firt_op_is_empty(&op)) return firt_op_end(&op, FIRT_OK);
  return run(&op, &work);
}

firt_status firt_arithmetic(firt_operator op, const firt_value *a, const firt_value *b, firt_stream *stream,
                            firt_tensor **out) {
  if ((unsigned)op >= WHERE) return firt_refuse("op is %d, which is not a firt_operator", (int)op);
  FIRT_REQUIRE(a);
  if (OPERATORS[op].operands == 2) {
    FIRT_REQUIRE(b);
    return apply((int)op, (firt_map_input[]){{"the left operand", *a}, {"the right operand", *b}}, 2, stream,
                 out);
  }
  if (b) return firt_refuse("b is given, but must be NULL for an operator that takes one operand");
  return apply((int)op, &(firt_map_input){"the operand", *a}, 1, stream, out);
}

firt_status firt_where(firt_tensor *condition, const firt_value *a, const firt_value *b, firt_stream *stream,
                       firt_tensor **out) {
  FIRT_TRY(firt_check_handle("condition", condition, FIRT_TENSOR));
  FIRT_TRY(firt_check_dtype("condition", condition, FIRT_BOOL, FIRT_BOOL));
  FIRT_REQUIRE(a);
  FIRT_REQUIRE(b);
  firt_map_input inputs[] = {{"condition", {FIRT_VALUE_TENSOR, .tensor = condition}}, {"a", *a}, {"b", *b}};
  return apply(WHERE, inputs, FIRT_COUNT(inputs), stream, out);
}

firt_status firt_clamp(firt_tensor *tensor, const firt_value *low, const firt_value *high,
                       firt_stream *stream, firt_tensor **out) {
  if (!low && !high) return firt_refuse("neither low nor high is given, but one must be");
  firt_map_input inputs[MOST_TERMS] = {{"the tensor", {FIRT_VALUE_TENSOR, .tensor = tensor}}};
  int count = 1;
  if (low) inputs[count++] = (firt_map_input){"low", *low};
  if (high) inputs[count++] = (firt_map_input){"high", *high};
  return apply(low && high ? CLAMP : low ? FIRT_FN_MAXIMUM : FIRT_FN_MINIMUM, inputs, count, stream, out);
}
