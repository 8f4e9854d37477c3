// Resets a GPU after a fault. NVIDIA promises only that a new process will work, so the driver may refuse.
#include "core/epoch.h"
#include "core/error.h"
#include "core/fault.h"
#include "core/order.h"

static firt_status has_faulted(firt_device device, bool *faulted) {
  *faulted = firt_epoch_of(device).before > 0; // if it has no context, its last reset failed
  if (!firt_device_started(device)) return FIRT_OK;
  firt_scope scope;
  *faulted = firt_device_enter(device, &scope) != FIRT_OK;
  if (*faulted) return FIRT_OK;
  CUresult result = firt_cuda.cuCtxSynchronize();
  firt_device_leave(scope);
  *faulted = firt_is_fault(result);
  return *faulted ? FIRT_OK : firt_driver_check(result, "cuCtxSynchronize");
}

static firt_status reset(firt_device device) {
  firt_status status = firt_device_reset(device);
  firt_scope scope = {0};
  if (status == FIRT_OK) status = firt_device_enter(device, &scope);
  firt_pool_forget(device, status == FIRT_OK);
  firt_device_leave(scope);
  firt_staging_forget(device);
  firt_forget_launches();
  firt_reclaim_all();
  return status;
}

firt_status firt_device_recover(firt_device device, bool *was_reset) {
  const firt_device_info *info;
  FIRT_REQUIRE(was_reset);
  *was_reset = false;
  FIRT_TRY(firt_device_lookup(device, &info));
  if (device == FIRT_CPU) return FIRT_OK;
  const char *name = firt_device_name(device);
  pthread_mutex_lock(&firt_order_lock);
  bool capturing = firt_capture_is_open(device) || firt_host_is_capturing(device), faulted;
  pthread_mutex_unlock(&firt_order_lock);
  if (capturing) return firt_refuse("cannot recover %s during a capture on it", name);
  FIRT_TRY(has_faulted(device, &faulted));
  if (!faulted) return FIRT_OK;
  if (firt_device_is_shared(device))
    return firt_fail(FIRT_UNSUPPORTED,
                     "%s has faulted, but the host uses its context too, so it is not reset. The CPU still "
                     "works: save its tensors, and start a new process",
                     name);
  *was_reset = true;
  return reset(device);
}

bool firt_tensor_is_lost(const firt_tensor *tensor) {
  return firt_is_handle(tensor, FIRT_TENSOR) && firt_is_lost(tensor->object.epoch);
}
