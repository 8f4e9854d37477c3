// Fails each host allocation and each call of the driver in turn. The ops are reached through Lua, in
// spec/support/failure/scenarios.lua; here is what only a C host can call.
#include <dlpack/dlpack.h>
#include <glob.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/files.h"
#include "core/core.h"
#include "core_host.h"
#include "failure/sweep.h"
#include "lua_support.h"
#include "ops/comm/nccl.h"

static double_state *use_devices(const char *device) {
  double_state *driver = use_double();
  driver->gpus = 2;
  setenv("FIRT_DEVICE", device, true);
  setenv("FIRT_CUBLASLT", firt_path_of("%s", getenv("FIRT_DRIVER")).text, true);
  unsetenv("FIRT_TUNING");
  return driver;
}

// Then the runs of a sweep can compile, and do so quickly.
static void load_compiler(void) {
  char report[2048];
  firt_report(report, sizeof report);
}

// Scripts

static lua_State *state;

// Calls the function at 1 with the values after it, and pushes its results unless it fails.
static bool call_fails(lua_State *L) {
  int count = lua_gettop(L);
  luaL_where(L, 1);
  firt_path where = firt_path_of("the step at %s", lua_tostring(L, -1));
  lua_pop(L, 1);
  luaL_checkstack(L, count, NULL);
  for (int i = 1; i <= count; i++) lua_pushvalue(L, i);
  step_begin();
  bool failed = lua_pcall(L, count - 1, LUA_MULTRET, 0) != LUA_OK;
  step_end(where.text, !failed ? NULL : lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : "");
  if (failed) lua_settop(L, count);
  return failed;
}

static int script_step(lua_State *L) {
  int count = lua_gettop(L);
  while (call_fails(L)) continue;
  return lua_gettop(L) - count;
}

static int script_fails(lua_State *L) {
  lua_pushboolean(L, call_fails(L));
  return 1;
}

static int script_lacks_memory(lua_State *L) {
  lua_pushboolean(L, lacks_memory());
  return 1;
}

// A plain value, or nested arrays of them.
static int script_observe(lua_State *L) {
  if (!lua_istable(L, -1)) {
    observe_text(luaL_tolstring(L, -1, NULL));
    lua_pop(L, 1);
  }
  for (lua_Integer i = 1; lua_istable(L, -1) && i <= luaL_len(L, -1); i++) {
    lua_geti(L, -1, i);
    script_observe(L);
  }
  lua_pop(L, 1);
  return 0;
}

static void run_scenario(void) {
  lua_pushfstring(state, "%s/", sweep_folder());
  if (lua_pcall(state, 1, 0, 0) != LUA_OK) FAIL("%s", lua_tostring(state, -1));
  DO(lua_close(state));
}

// The modules are loaded first, or most of the calls would be those of Lua's parser.
static void sweep_script(const char *name, const char *device) {
  double_state *driver = use_devices(device);
  state = new_state();
  const luaL_Reg functions[] = {{"step", script_step},
                                {"fails", script_fails},
                                {"lacks_memory", script_lacks_memory},
                                {"observe", script_observe},
                                {0}};
  luaL_newlib(state, functions);
  lua_setglobal(state, "sweep");
  run_script(state, "for _, name in ipairs { 'formats.npy', 'formats.npz', 'formats.safetensors',"
                    "'output.tensor' } do require('fi.' .. name) end\n"
                    "collectgarbage()\n"
                    "return assert(loadfile 'spec/support/failure/scenarios.lua')(sweep)");
  CHECK_EQUAL(lua_getfield(state, -1, name), LUA_TFUNCTION);
  sweep(driver, run_scenario);
  lua_close(state);
}

#define SWEEP_ON_DOUBLE(name)                                                                                \
  TEST(name) { sweep_script(#name, "cuda"); }
#define SWEEP_ON_BOTH(name)                                                                                  \
  SWEEP_ON_DOUBLE(name)                                                                                      \
  TEST(name##_on_the_cpu) { sweep_script(#name, "cpu"); }

SWEEP_ON_BOTH(tensors)
SWEEP_ON_BOTH(copies)
SWEEP_ON_BOTH(streams)
SWEEP_ON_BOTH(graphs)
SWEEP_ON_BOTH(pools)
SWEEP_ON_DOUBLE(files)
SWEEP_ON_DOUBLE(archives)
SWEEP_ON_BOTH(merges)
SWEEP_ON_BOTH(maps)
SWEEP_ON_BOTH(methods)
SWEEP_ON_BOTH(products)
SWEEP_ON_BOTH(layers)
SWEEP_ON_BOTH(sampling)
SWEEP_ON_BOTH(indexer)
SWEEP_ON_BOTH(linear)
SWEEP_ON_BOTH(attention)
SWEEP_ON_DOUBLE(prefill)
SWEEP_ON_BOTH(plans)
SWEEP_ON_BOTH(updates)
SWEEP_ON_DOUBLE(mods)
SWEEP_ON_BOTH(device_updates)
SWEEP_ON_DOUBLE(masked_device_updates)
SWEEP_ON_BOTH(cascades)
SWEEP_ON_BOTH(copied_pages)
SWEEP_ON_BOTH(formats)
SWEEP_ON_BOTH(sparse)
SWEEP_ON_BOTH(biases)
SWEEP_ON_BOTH(cached_plans)
SWEEP_ON_BOTH(one_rank)
SWEEP_ON_BOTH(replays)
SWEEP_ON_DOUBLE(synchronised_launches)

TEST(kernels) {
  use_devices("cuda");
  load_compiler();
  sweep_script("kernels", "cuda");
}

TEST(recovery) {
  setenv("FIRT_DOUBLE_TRAP", "keep_busy", true);
  sweep_script("recovery", "cuda");
}

// A host's own objects

static void observe_byte(firt_tensor *tensor) { observe(&(int){last_byte(tensor)}, sizeof(int)); }

static void count_release(void *count) { ++*(int *)count; }

static firt_status fill(firt_tensor *tensor, uint8_t value, firt_stream *stream) {
  return firt_fill(tensor, FIRT_U8, &value, stream);
}

static void lend_memory(void) {
  CUcontext context = host_primary_context(0);
  char *memory = host_memory(8), on_cpu[8];
  CHECK_CUDA(cuCtxPopCurrent, &context);
  firt_stream *stream = NULL;
  firt_tensor *tensors[3];
  int releases = 0;
  STEP(firt_device_adopt(0, context));
  STEP(firt_stream_adopt(0, NULL, &stream));
  for (int i = 0; i < 3; i++) {
    firt_layout layout = {i < 2 ? 0 : FIRT_CPU, FIRT_U8, 1, {8}, {1}};
    STEP(firt_tensor_wrap(&layout, i < 2 ? memory : on_cpu, count_release, &releases, &tensors[i]));
    STEP(fill(tensors[i], 1, stream));
  }
  DO(firt_tensor_release(tensors[0]));
  DO(firt_bytes_in_use());
  CHECK_EQUAL(releases, 0); // the fill has not run
  STEP(firt_tensor_withdraw(tensors[1]));
  STEP(fill(tensors[2], 2, stream));
  for (int i = 1; i < 3; i++) DO(firt_tensor_release(tensors[i]));
  DO(firt_stream_release(stream));
  CHECK_OK(firt_device_sync(0));
  CHECK_EQUAL(releases, 3);
  host_free(memory);
}

static void exchange_by_dlpack(void) {
  host_context();
  firt_stream *producer = NULL, *consumer = NULL, *own = NULL;
  CUstream native = host_stream();
  STEP(firt_stream_adopt(0, native, &consumer));
  STEP(firt_stream_adopt(0, CU_STREAM_PER_THREAD, &producer));
  STEP(firt_stream_create(0, 0, &own));
  firt_tensor *tensor = NULL, *taken = NULL;
  DLManagedTensorVersioned *managed = NULL;
  STEP(firt_tensor_create(0, FIRT_U8, SHAPE(8), producer, &tensor));
  STEP(fill(tensor, 7, producer));
  STEP(firt_tensor_to_dlpack(tensor, consumer, &managed));
  DO(firt_tensor_release(tensor));
  STEP(firt_tensor_from_dlpack(managed, consumer, &taken));
  observe_byte(taken);
  STEP(fill(taken, 8, own));
  STEP(firt_tensor_to_dlpack(taken, NULL, &managed));
  DO(firt_tensor_release(taken));
  DO(managed->deleter(managed));
  STEP(firt_stream_sync(consumer));
  firt_stream *streams[] = {producer, consumer, own};
  for (int i = 0; i < 3; i++) DO(firt_stream_release(streams[i]));
}

static void *allocate(void *context, firt_device device, size_t bytes, void *stream) {
  (void)device, (void)stream;
  size_t *used = context;
  *used += 256;
  return bytes <= 256 ? (char *)used[1] + *used : NULL;
}

static void give_back(void *context, firt_device device, void *data, size_t bytes, void *stream) {
  (void)device, (void)data, (void)bytes, (void)stream;
  ((size_t *)context)[2] += 256;
}

static void use_an_allocator(void) {
  host_primary_context(0);
  size_t arena[3] = {0, (size_t)host_memory(4096), 0};
  firt_stream *stream = new_stream(0);
  firt_tensor *tensor = NULL, *captured = NULL;
  STEP(firt_set_allocator(&(firt_allocator){sizeof(firt_allocator), arena, allocate, give_back}));
  STEP(firt_tensor_create(0, FIRT_U8, SHAPE(8), stream, &tensor));
  STEP(firt_capture_begin(stream));
  STEP(firt_tensor_create(0, FIRT_U8, SHAPE(8), stream, &captured));
  STEP(firt_copy(captured, tensor, stream));
  DO(firt_tensor_release(captured));
  DO(firt_stream_release(stream)); // which abandons the capture
  DO(firt_tensor_release(tensor));
  CHECK_OK(firt_device_sync(0));
  CHECK_EQUAL(arena[0], arena[2]);
}

static void join_the_hosts_capture(void) {
  host_primary_context(0);
  CUstream native = host_stream();
  firt_stream *stream = adopted(native), *branch = new_stream(0), *writer = new_stream(0);
  firt_tensor *from = new_bytes(writer, 8), *to = NULL;
  firt_event *event = NULL;
  firt_tensor_serialize(from);
  set_bytes(from, 5, writer);
  uint8_t bytes[8];
  STEP(firt_download(bytes, from, sizeof bytes, stream)); // neither may be taken for part of a capture
  STEP(firt_upload(from, bytes, sizeof bytes, stream));
  host_begin_capture(native);
  STEP(firt_tensor_create(0, FIRT_U8, SHAPE(8), stream, &to));
  STEP(firt_stream_record(stream, &event));
  STEP(firt_copy(to, from, stream));
  STEP(firt_stream_wait(branch, event));
  STEP(fill(from, 6, branch));
  wait_for(stream, branch);
  DO(firt_event_release(event));
  DO(firt_tensor_release(from));
  CUgraphExec graph = host_end_capture(native);
  CHECK_CUDA(cuGraphLaunch, graph, native);
  CHECK_CUDA(cuGraphExecDestroy, graph);
  STEP(firt_device_sync(0));
  observe_byte(to);
  firt_tensor_release(to);
  firt_stream *streams[] = {stream, branch, writer};
  for (int i = 0; i < 3; i++) DO(firt_stream_release(streams[i]));
}

static void work_in_the_hosts_context(void) {
  host_primary_context(0);
  CUcontext own = host_context();
  CUstream native = host_stream();
  firt_stream *stream = NULL;
  firt_tensor *tensor = NULL;
  STEP(firt_device_adopt(0, own));
  STEP(firt_stream_adopt(0, native, &stream));
  STEP(firt_tensor_create(0, FIRT_U8, SHAPE(8), stream, &tensor));
  STEP(fill(tensor, 1, stream));
  DO(firt_stream_release(stream));
  DO(firt_tensor_release(tensor));
}

// The second tensor fits only once the free of the first has run.
static void run_short_of_gpu_memory(void) {
  use_double()->memory = 1000;
  firt_stream *first = new_stream(0), *second = new_stream(0);
  firt_tensor *tensor = NULL;
  firt_tensor_release(new_bytes(first, 600));
  STEP(firt_tensor_create(0, FIRT_U8, SHAPE(600), second, &tensor));
  firt_tensor_release(tensor);
  firt_stream_release(first);
  firt_stream_release(second);
}

static firt_status stage(uint8_t value, firt_tensor *to, firt_stream *stream) {
  firt_staging *staging = NULL;
  FIRT_TRY(firt_staging_acquire(0, 32 * MIB, &staging));
  *(uint8_t *)firt_staging_data(staging) = value;
  return firt_staging_send(staging, 1, to, stream);
}

// There are only two buffers of that size, so the third copy waits for one.
static void reuse_staging_memory(void) {
  enum { COPIES = 4 };
  firt_stream *stream = new_stream(0);
  firt_tensor *tensors[COPIES];
  for (int i = 0; i < COPIES; i++) {
    tensors[i] = new_bytes(stream, 1);
    if (i == COPIES - 1) CHECK_OK(firt_capture_begin(stream));
    STEP(stage((uint8_t)i, tensors[i], stream));
  }
  firt_stream_release(stream);
  for (int i = 0; i < COPIES; i++) {
    CHECK_EQUAL(last_byte(tensors[i]), i);
    firt_tensor_release(tensors[i]);
  }
}

static void embed_lua(void) {
  lua_State *L = luaL_newstate();
  firt_stream *stream = new_stream(0), *current = NULL;
  firt_tensor *lent = NULL, *taken = NULL;
  STEP(firt_lua_open(L));
  STEP(firt_lua_get_stream(L, &current));
  STEP(firt_lua_set_stream(L, stream));
  STEP(firt_lua_push_buffer(L, &(firt_layout){.device = FIRT_CPU, .dtype = FIRT_U8}, &(char){0}, &lent));
  STEP(firt_lua_push_tensor(L, lent));
  STEP(firt_lua_to_tensor(L, -1, &taken));
  STEP(firt_lua_get_stream(L, &current));
  CHECK(current == stream && lua_gettop(L) == 2);
  DO(lua_close(L));
  firt_tensor_release(lent);
  firt_tensor_release(taken);
  firt_stream_release(stream);
}

// Several ranks

static void leave_running(void *unused) { (void)unused; }

// A call that fails once its transfer has begun ends the communicator, so the next try has a new one.
#define STEP_AMONG_RANKS(call)                                                                               \
  while (FAILS(call)) {                                                                                      \
    firt_comm_release(comm);                                                                                 \
    CHECK_OK(firt_comm_create(&adopted, &comm));                                                             \
  }

static void work_among_ranks(void) {
  firt_comm_options adopted = {.size = sizeof adopted, .abort = leave_running};
  firt_nccl_config config = {.size = sizeof config, .magic = 0xcafebeef};
  CHECK_EQUAL(firt_nccl.ncclCommInitRankConfig(&adopted.nccl, 2, (firt_nccl_id){""}, 0, &config),
              FIRT_NCCL_SUCCESS);
  firt_stream *stream = new_stream(0);
  firt_comm *comm = NULL;
  firt_tensor *q = NULL, *turned = NULL, *all = NULL, *out = NULL, *lse = NULL;
  CHECK_OK(firt_tensor_create(0, FIRT_F16, SHAPE(2, 2, 64), stream, &q));
  CHECK_OK(firt_tensor_transpose(q, 0, 1, &turned));
  firt_comm_attention_options scatter = {.size = sizeof scatter, .scatter = true};
  firt_comm_attention_options ring = {.size = sizeof ring, .ring = true};
  STEP(firt_comm_create(&adopted, &comm));
  STEP_AMONG_RANKS(firt_comm_all_gather(comm, turned, stream, &all));
  STEP_AMONG_RANKS(firt_comm_recv(comm, turned, 1, stream));
  STEP_AMONG_RANKS(firt_comm_attention(comm, q, q, q, &scatter, stream, &out, &lse));
  STEP_AMONG_RANKS(firt_comm_merge_states(comm, out, lse, NULL, stream, &out, &lse));
  STEP_AMONG_RANKS(firt_comm_attention(comm, q, turned, q, &ring, stream, &out, &lse));
  DO(firt_comm_release(comm));
  firt_tensor *tensors[] = {q, turned, all, out, lse};
  for (int i = 0; i < 5; i++) firt_tensor_release(tensors[i]);
  firt_stream_release(stream);
}

TEST(work_among_ranks) {
  double_state *driver = use_devices("cuda");
  setenv("FIRT_NCCL", firt_path_of("%s/double/nccl.so", getenv("FIRT_BUILD")).text, true);
  CHECK_OK(firt_nccl_open(false));
  sweep(driver, work_among_ranks);
}

// Files and the compiler

static void observe_trial(void *unused, const firt_trial *trial) {
  (void)unused;
  observe_text(trial->config);
}

static void store_tuning(void) {
  static char reason[3000]; // so that the text of the file outgrows its first buffer
  memset(reason, 'x', sizeof reason - 1);
  firt_path path = firt_path_of("%s/tuning.txt", sweep_folder());
  firt_stream *stream = new_stream(0);
  firt_tensor *q = NULL;
  firt_plan *plan = NULL;
  firt_tuning_key key, other;
  char text[512];
  CHECK_OK(firt_tensor_create(0, FIRT_F16, SHAPE(1, 1, 64), stream, &q));
  CHECK_OK(firt_plan_create(q, q, q, NULL, stream, &plan));
  STEP(firt_plan_key(plan, text, sizeof text));
  STEP(firt_plan_tuning_key(plan, &key));
  firt_plan_release(plan);
  firt_kernel_source source = {sizeof source, .text = "#include \"tensor/move.cuh\"", .name = "k"};
  STEP(firt_kernel_tuning_key(0, &source, "n=1", &other));
  observe_text(key.kernel);
  observe_text(other.kernel);
  firt_trial trials[] = {{FIRT_TIMED, 5, "splits=2", NULL},
                         {FIRT_FAILED, 0, "a=1", reason},
                         {FIRT_FAILED, 0, "a=2", reason},
                         {FIRT_FAILED, 0, "a=3", reason}};
  STEP(firt_tuning_save(path.text, &other, trials, 4));
  STEP(firt_tuning_save(path.text, &key, trials, 4));
  STEP(firt_tuning_read(path.text, &other, observe_trial, NULL));
  STEP(firt_tuning_winner(path.text, &key, text, sizeof text));
  observe_text(text);
  STEP(firt_use_tuning(path.text));
  STEP(firt_tuning_file(text, sizeof text));
  STEP(firt_plan_create(q, q, q, NULL, stream, &plan));
  CHECK_OK(firt_plan_explain(plan, text, sizeof text));
  CHECK(lacks_memory() || strstr(text, "tuning")); // the planner's own choice is right too
  firt_plan_release(plan);
  firt_tensor_release(q);
  firt_stream_release(stream);
  unlink(path.text);
}

static firt_status compile(const char *text) {
  const char *const flags[] = {"--minimal", NULL};
  firt_user_kernel *kernel = NULL;
  firt_kernel_source source = {sizeof source, .text = text, .name = "k", .flags = flags};
  firt_status status = firt_user_kernel_create(FIRT_CPU, &source, &kernel);
  firt_user_kernel_release(kernel);
  return status;
}

static void fill_a_cache(void) {
  char text[2048];
  STEP(firt_jit_configure(&(firt_jit_settings){sizeof(firt_jit_settings), .cache_dir = sweep_folder()}));
  STEP(firt_cache_location(text, sizeof text));
  STEP(compile("__global__ void k() {}"));
  DO(firt_report(text, sizeof text));
  STEP(firt_cache_list(NULL, NULL));
  STEP(firt_cache_clear(NULL, NULL));
}

static void remove_files(void) {
  glob_t found = {0};
  glob(firt_path_of("%s/*", sweep_folder()).text, 0, NULL, &found);
  glob(firt_path_of("%s/*/*", sweep_folder()).text, GLOB_APPEND, NULL, &found);
  for (size_t i = found.gl_pathc; i > 0; i--) CHECK_EQUAL(remove(found.gl_pathv[i - 1]), 0);
  globfree(&found);
}

// A task that fails on its thread gives its error to the next call.
static firt_status compile_deferred(const char *text) {
  firt_deferral_begin();
  firt_status status = compile(text);
  int64_t ticket = firt_deferral_end();
  if (status != FIRT_DEFERRED) return status;
  CHECK(firt_deferral_wait(ticket, 100000));
  return compile_deferred(text);
}

static void compile_on_other_threads(void) {
  static volatile int interrupted;
  firt_path record = firt_path_of("%s/record.lua", sweep_folder());
  STEP(firt_jit_configure(
      &(firt_jit_settings){sizeof(firt_jit_settings), .cache_dir = sweep_folder(), .record = record.text}));
  STEP(compile_deferred("__global__ void k() {}"));
  DO(firt_deferral_cancel());
  firt_set_interrupt(&interrupted);
  STEP(compile("__global__ void k() {}"));
  while (firt_jit_is_busy()) usleep(100);
  remove_files();
}

static void rehearse(void) {
  int64_t kernels = 0;
  firt_recorded_kernel kernel = {sizeof kernel, .name = "k", .source = "__global__ void k() {}"};
  STEP(firt_rehearse(90));
  STEP(firt_rehearsal_note(&kernel));
  STEP(firt_rehearsal_compile(sweep_folder(), &kernels));
  CHECK_EQUAL(kernels, 1);
  remove_files();
}

#define SWEEP(scenario)                                                                                      \
  TEST(scenario) {                                                                                           \
    start_on_double();                                                                                       \
    sweep(use_devices("cuda"), scenario);                                                                    \
  }

SWEEP(lend_memory)
SWEEP(exchange_by_dlpack)
SWEEP(use_an_allocator)
SWEEP(join_the_hosts_capture)
SWEEP(work_in_the_hosts_context)
SWEEP(run_short_of_gpu_memory)
SWEEP(reuse_staging_memory)
SWEEP(embed_lua)
SWEEP(store_tuning)

#define SWEEP_WITH_COMPILER(scenario)                                                                        \
  TEST(scenario) {                                                                                           \
    double_state *driver = use_devices("cuda");                                                              \
    load_compiler();                                                                                         \
    sweep(driver, scenario);                                                                                 \
  }

SWEEP_WITH_COMPILER(fill_a_cache)
SWEEP_WITH_COMPILER(compile_on_other_threads)

// On one core, since what the compiler keeps for good counts as a leak only if this thread gets the work.
TEST(rehearse) {
  cpu_set_t core;
  CPU_ZERO(&core);
  CPU_SET(sched_getcpu(), &core);
  CHECK_EQUAL(sched_setaffinity(0, sizeof core, &core), 0);
  double_state *driver = use_double();
  driver->gpus = 1;
  sweep(driver, rehearse);
}
