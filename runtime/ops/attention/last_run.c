// A plan's last run on a GPU. The next is mostly another layer's, whose tensors differ only in their
// addresses, and so it needs no second check of their layouts, and no second translation into the kernels'
// arguments.
#include <string.h>

#include "ops/attention/attention.h"

enum { Q, K, V, OUT, LSE, WIDEST_VECTOR = 16 };

static bool has_layout(const firt_tensor *tensor, const firt_layout *wanted) {
  const firt_layout *layout = &tensor->layout;
  bool same =
      layout->device == wanted->device && layout->dtype == wanted->dtype && layout->dims == wanted->dims;
  for (int i = 0; same && i < layout->dims; i++)
    same = layout->shape[i] == wanted->shape[i] && layout->strides[i] == wanted->strides[i];
  return same;
}

static bool stands_in(const firt_tensor *tensor, const firt_layout *layout) {
  return firt_check_handle("a tensor", tensor, FIRT_TENSOR) == FIRT_OK && has_layout(tensor, layout) &&
         (uintptr_t)tensor->data % WIDEST_VECTOR == 0;
}

// Any tensor but q, k and v has checks of its own, and an empty k has no address to show a latent by.
void firt_remember_run(firt_last_run *last, const firt_operands *o, const firt_mapped_params *arguments,
                       int passes) {
  firt_inputs inputs;
  firt_list_inputs(o, &inputs);
  if (!o->v || inputs.count > V + 1 || o->params || o->k->layout.shape[0] == 0) return;
  last->operands = *o;
  last->number++;
  last->given = *o->given;
  last->v_starts_k = o->v->data == o->k->data;
  const firt_tensor *tensors[] = {o->q, o->k, o->v, o->out, o->lse};
  for (int i = Q; i <= LSE; i++) last->layouts[i] = tensors[i] ? tensors[i]->layout : (firt_layout){0};
  for (int i = 0; i < passes; i++) last->params[i] = arguments[i].params;
}

bool firt_recall_inputs(const firt_last_run *last, firt_operands *o) {
  // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): padding that differs costs only time
  if (!last->number || !o->v || memcmp(o->given, &last->given, sizeof last->given) != 0) return false;
  if (!stands_in(o->q, &last->layouts[Q]) || !stands_in(o->k, &last->layouts[K]) ||
      !stands_in(o->v, &last->layouts[V]) || last->v_starts_k != (o->v->data == o->k->data))
    return false;
  const firt_operands *checked = &last->operands;
  o->k_view = checked->k_view, o->k_view.values.data = o->k->data;
  o->v_view = checked->v_view, o->v_view.values.data = o->v->data;
  o->layer = checked->layer;
  o->scale = checked->scale, o->v_scale = checked->v_scale;
  o->repeats = last->number;
  return true;
}

// A framework that allocates the results may meanwhile have made another run.
bool firt_repeats_run(const firt_last_run *last, const firt_operands *o) {
  return o->repeats && o->repeats == last->number && stands_in(o->out, &last->layouts[OUT]) &&
         (o->lse ? has_layout(o->lse, &last->layouts[LSE]) : !last->layouts[LSE].dtype);
}

void firt_recall_params(const firt_last_run *last, int pass, const firt_operands *o,
                        firt_attention_params *p) {
  *p = last->params[pass];
  p->q_rope.data = o->q->data + (p->q_rope.data - p->q.data);
  p->q.data = o->q->data, p->k.data = o->k->data, p->v.data = o->v->data, p->out.data = o->out->data;
  if (o->lse) p->lse.data = o->lse->data;
}
