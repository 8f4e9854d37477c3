// The host's settings for the JIT, and the report of what was found with them.
#include <string.h>

#include "base/environment.h"
#include "base/error.h"
#include "core/device.h"
#include "jit/stages.h"

firt_status firt_jit_configure(const firt_jit_settings *settings) {
  static const char *const fields[] = {"cache_dir", "nvrtc",   "cccl",   "kernel_path",
                                       "profile",   "kernels", "record", "cache_limit"};
  static const char *const variables[] = {"FIRT_CACHE_DIR",   "FIRT_NVRTC",      "FIRT_CCCL",
                                          "FIRT_KERNEL_PATH", "FIRT_PROFILE",    "FIRT_KERNELS",
                                          "FIRT_RECORD",      "FIRT_CACHE_LIMIT"};
  enum { COUNT = sizeof fields / sizeof *fields };
  firt_jit_settings given;
  FIRT_REQUIRE(settings);
  FIRT_TRY(firt_read_options("settings", settings, &given, sizeof given));
  if (given.profile && *given.profile) FIRT_TRY(firt_profile_parse(given.profile, &(firt_profile){0}));
  if (given.cache_limit && *given.cache_limit)
    FIRT_TRY(firt_parse_cache_limit("cache_limit", given.cache_limit, &(int64_t){0}));
  const char *values[COUNT] = {given.cache_dir, given.nvrtc,   given.cccl,   given.kernel_path,
                               given.profile,   given.kernels, given.record, given.cache_limit};
  for (int i = 0; i < COUNT; i++)
    if (values[i] && strlen(values[i]) >= PATH_MAX)
      return firt_refuse("%s has %zu bytes, but a path can have %d at most", fields[i], strlen(values[i]),
                         PATH_MAX - 1);
  FIRT_TRY(firt_override_settings(variables, values, COUNT));
  firt_toolchain_forget();
  firt_jit_refresh();
  return FIRT_OK;
}

// The report has a line for each thing, which says how to get it if it is missing.

// Starts a line, and ends it with the reason if `status` is a failure.
static bool begin_line(firt_text *text, const char *label, firt_status status) {
  firt_text_add(text, "%-9s", label);
  if (status != FIRT_OK) firt_text_add(text, "%s\n", firt_last_error());
  return status == FIRT_OK;
}

static void add_gpus(firt_text *text) {
  int gpus = 0;
  if (firt_device_count(&gpus) != FIRT_OK) gpus = 0;
  if (gpus == 0) firt_text_add(text, "%-9snone; the CPU device runs each op's reference\n", "GPUs");
  for (firt_device device = 0; device < gpus; device++) {
    const firt_device_info *info = NULL;
    if (begin_line(text, firt_device_name(device), firt_device_lookup(device, &info)))
      firt_text_add(text, "%s, %s, %d SMs, %.1f GiB, %.0f GB/s\n", info->name,
                    firt_target_of(info->arch).name, info->sms, (double)info->memory / (1 << 30),
                    info->bandwidth / 1e9);
  }
}

// The toolchain for the first GPU.
static void add_toolchain(firt_text *text, int driver) {
  firt_toolchain found = {0};
  const firt_device_info *gpu = NULL;
  int version = 0, arch = firt_device_lookup(0, &gpu) == FIRT_OK ? gpu->arch : 0;
  if (firt_device_real_arch(0)) arch = firt_device_real_arch(0);
  firt_status status = firt_find_nvrtc(driver, arch, &found);
  if (status == FIRT_OK) status = firt_nvrtc_version(&found, &version);
  if (status == FIRT_OK) status = firt_nvrtc_check_driver(&found, version, driver);
  if (begin_line(text, "NVRTC", status))
    firt_text_add(text, "%d.%d, %s\n", version / 1000, version % 1000 / 10, found.nvrtc.text);
  if (version >= FIRT_FIRST_FAULTY_NVRTC && version < FIRT_FIRST_MENDED_NVRTC)
    firt_text_add(
        text, "%-9sit can miscompile; with driver 580 or later, `make setup` fetches one that is mended\n",
        "");
  if (begin_line(text, "CCCL", firt_find_cccl(&found)))
    firt_text_add(text, "%d.%d.%d, %s\n", found.cccl_version / 1000000, found.cccl_version / 1000 % 1000,
                  found.cccl_version % 1000, found.cccl.text);
  if (begin_line(text, "headers", firt_find_headers(&found))) firt_text_add(text, "%s\n", found.headers.text);
}

// False if the setting is unset.
static bool add_folder(firt_text *text, const char *label, const char *setting) {
  const char *folder = firt_setting(setting);
  if (folder)
    firt_text_add(text, "%-9s%s (from %s)%s\n", label, folder, setting,
                  firt_is_folder(folder) ? "" : ", which is not a folder");
  return folder != NULL;
}

void firt_report(char *text, size_t capacity) {
  firt_text lines = firt_text_start(text, text ? capacity : 0);
  firt_profile profile = FIRT_RELEASE;
  firt_path cache;
  int driver = begin_line(&lines, "driver", firt_driver_open()) ? firt_cuda.version : 0;
  if (driver)
    firt_text_add(&lines, "for CUDA %d.%d, %s\n", driver / 1000, driver % 1000 / 10, firt_cuda.path);
  add_gpus(&lines);
  add_toolchain(&lines, driver);
  if (!add_folder(&lines, "kernels", "FIRT_KERNEL_PATH")) firt_text_add(&lines, "%-9sbuilt in\n", "kernels");
  if (begin_line(&lines, "profile", firt_default_profile(&profile)))
    firt_text_add(&lines, "%s\n", firt_profile_name(profile));
  (void)add_folder(&lines, "compiled", "FIRT_KERNELS");
  if (begin_line(&lines, "cache", firt_cache_check(&cache))) firt_text_add(&lines, "%s\n", cache.text);
}
