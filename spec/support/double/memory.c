// Device memory, pinned memory, and copies.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "inside.h"

#define FIRST_ADDRESS 0xD0000000100000ULL // no pointer of the host's, and unlike any size or stride
enum { ALIGNMENT = 256, GAP = 4096, LARGEST_POISONED = 1 << 20, POISON = 0xA5 };

typedef struct allocation {
  CUdeviceptr address;
  size_t bytes;
  int device;
  char *contents;
  tick made;
  vector_clock uses;
  bool freed, managed;
  bool of_a_graph; // so queries do not know it
} allocation;

typedef struct pinned_block {
  struct pinned_block *next;
  size_t bytes;
  _Alignas(16) char contents[];
} pinned_block;

static allocation *allocations; // all that there have been, by address
static size_t allocation_count;
static CUdeviceptr next_address = FIRST_ADDRESS;
static pinned_block *pinned_blocks;

static int compare_address(const void *key, const void *element) {
  CUdeviceptr address = *(const CUdeviceptr *)key;
  const allocation *each = element;
  return address < each->address ? -1 : address - each->address >= each->bytes;
}

static allocation *find(CUdeviceptr address) {
  if (allocation_count == 0) return NULL;
  return bsearch(&address, allocations, allocation_count, sizeof *allocations, compare_address);
}

// Checks, as work is queued

static CUresult touch(CUstream stream, tick when, CUdeviceptr address, size_t bytes, const char *who) {
  allocation *block = find(address);
  const char *wrong = !block                                            ? "that was never allocated"
                      : block->freed                                    ? "after its free"
                      : bytes > block->address + block->bytes - address ? "past its end"
                      : block->device != stream->handle.device          ? "of another GPU"
                      : !double_clock_has(&stream->clock, block->made)  ? "before its allocation is certain"
                                                                        : NULL;
  if (wrong)
    return double_fault(CUDA_ERROR_ILLEGAL_ADDRESS, "%s uses memory %s (%#llx)", who, wrong, address);
  double_clock_add(&block->uses, when);
  return CUDA_SUCCESS;
}

// Any word of the parameters that points into an allocation is taken for a use of it. One with a small low
// half is rather an int, and padding that still holds the high half of a pointer.
static CUresult touch_parameters(CUstream stream, tick when, const double_launch *launch) {
  for (size_t offset = 0; offset + sizeof(CUdeviceptr) <= launch->size; offset += sizeof(CUdeviceptr)) {
    CUdeviceptr word;
    memcpy(&word, launch->parameters + offset, sizeof word);
    if ((uint32_t)word > UINT16_MAX && find(word)) TRY(touch(stream, when, word, 1, launch->name));
  }
  return CUDA_SUCCESS;
}

CUresult double_admit(CUstream stream, const work *item) {
  if (item->kind == ALLOCATE || item->kind == FREE) return CUDA_SUCCESS;
  if (item->kind == LAUNCH) return touch_parameters(stream, item->when, item->data);
  if (item->kind == DOWNLOAD || item->kind == COPY)
    TRY(touch(stream, item->when, item->from, item->bytes, "a copy"));
  if (item->kind == DOWNLOAD) return CUDA_SUCCESS;
  return touch(stream, item->when, item->to, item->bytes, item->kind == SET ? "a memset" : "a copy");
}

// Running work

// Large blocks cost nothing until they are touched.
static char *contents_at(CUdeviceptr address) {
  allocation *block = find(address);
  if (!block->contents && block->bytes <= LARGEST_POISONED)
    block->contents = memset(double_resize(NULL, block->bytes), POISON, block->bytes);
  if (!block->contents)
    block->contents =
        mmap(NULL, block->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block->contents == MAP_FAILED) abort();
  return block->contents + (address - block->address);
}

static void drop_contents(allocation *block) {
  if (block->bytes <= LARGEST_POISONED)
    free(block->contents);
  else if (block->contents)
    munmap(block->contents, block->bytes);
  block->contents = NULL;
}

static void repeat(char *to, size_t bytes, const void *pattern, size_t size) {
  memcpy(to, pattern, size);
  for (size_t done = size; done < bytes; done *= 2)
    memcpy(to + done, to, done < bytes - done ? done : bytes - done);
}

void double_perform(const work *item) {
  switch (item->kind) {
  case UPLOAD: memcpy(contents_at(item->to), item->data ? item->data : item->host, item->bytes); break;
  case DOWNLOAD: memcpy(item->host, contents_at(item->from), item->bytes); break;
  case COPY: memcpy(contents_at(item->to), contents_at(item->from), item->bytes); break;
  case SET: repeat(contents_at(item->to), item->bytes, item->data, item->data_size); break;
  case LAUNCH: double_run_kernel(item->data); break;
  case FREE: drop_contents(find(item->to)); break;
  case ALLOCATE: break;
  }
}

// Pools

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  ENTER_UNSAFE();
  *total = (size_t)firt_double.memory;
  *free = (size_t)(firt_double.memory - firt_double.bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *poolProps) {
  ENTER_UNSAFE();
  if (firt_double.has_no_pools) return double_reject(CUDA_ERROR_NOT_SUPPORTED, "this GPU has no pools");
  if (poolProps->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
      poolProps->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
      poolProps->location.id != double_current_device())
    return double_reject(CUDA_ERROR_INVALID_VALUE, "a pool must be of pinned memory on the current device");
  *pool = double_new_handle("pool", sizeof(double_handle));
  return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  FINISH_UNSAFE();
  TRY(double_check_handle(pool, "pool"));
  ((double_handle *)pool)->destroyed = true;
  return INTERCEPT();
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value) {
  ENTER_UNSAFE();
  if (attr == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) *(int64_t *)value = firt_double.bytes;
  return double_check_handle(pool, "pool");
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value) {
  ENTER_UNSAFE();
  if (attr == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) firt_double.release_threshold = *(const int64_t *)value;
  return double_check_handle(pool, "pool");
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t minBytesToKeep) {
  ENTER_UNSAFE();
  (void)minBytesToKeep; // these pools keep nothing
  firt_double.trims++;
  return double_check_handle(pool, "pool");
}

static bool must_fail(void) {
  int64_t since = ++firt_double.allocation_requests - firt_double.fail_allocation;
  return firt_double.fail_allocation > 0 && since >= 0 && since < firt_double.failures;
}

static allocation *add_allocation(size_t bytes, tick made) {
  if ((allocation_count & (allocation_count - 1)) == 0)
    allocations = double_resize(allocations, (2 * allocation_count + 1) * sizeof *allocations);
  allocation *block = &allocations[allocation_count++];
  *block =
      (allocation){.address = next_address, .bytes = bytes, .device = double_current_device(), .made = made};
  next_address += (bytes + GAP) / ALIGNMENT * ALIGNMENT;
  firt_double.allocations++;
  firt_double.bytes += (int64_t)bytes;
  return block;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *dptr, size_t bytesize, CUmemoryPool pool, CUstream hStream) {
  ENTER_UNSAFE();
  TRY(double_check_own_handle(pool, "pool"));
  TRY(double_resolve(&hStream));
  if (bytesize == 0) return double_reject(CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
  if (must_fail() || bytesize > (size_t)firt_double.memory) return CUDA_ERROR_OUT_OF_MEMORY;
  int64_t needed = firt_double.bytes + double_bytes_held(&hStream->clock) + (int64_t)bytesize;
  if (needed > firt_double.memory) return CUDA_ERROR_OUT_OF_MEMORY;
  TRY(double_submit(hStream, &(work){.kind = ALLOCATE}));
  *dptr = add_allocation(bytesize, (tick){&hStream->line, hStream->line.queued})->address;
  if (needed > firt_double.peak_bytes) firt_double.peak_bytes = needed;
  return CUDA_SUCCESS;
}

static void note_free(allocation *block) {
  block->freed = true;
  double_clock_clear(&block->uses);
  firt_double.allocations--;
  firt_double.bytes -= (int64_t)block->bytes;
}

CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream) {
  FINISH_UNSAFE();
  if (firt_double.has_no_pools) return double_fault(CUDA_ERROR_NOT_SUPPORTED, "this GPU has no pools");
  TRY(double_resolve(&hStream));
  allocation *block = find(dptr);
  if (!block || block->address != dptr)
    return double_fault(CUDA_ERROR_INVALID_VALUE, "a free of no allocation");
  if (block->freed) return double_fault(CUDA_ERROR_INVALID_VALUE, "a double free");
  if (!double_clock_has(&hStream->clock, block->made) || !double_clock_covers(&hStream->clock, &block->uses))
    return double_fault(CUDA_ERROR_INVALID_VALUE, "a free is not ordered after a use on another stream");
  TRY(double_submit(hStream, &(work){.kind = FREE, .to = dptr, .bytes = block->bytes}));
  note_free(block);
  return INTERCEPT();
}

// Memory from no pool

static timeline the_past;

static CUresult allocate_now(CUdeviceptr *address, size_t bytes, bool managed) {
  ENTER_UNSAFE();
  if (bytes == 0) return double_reject(CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
  if (must_fail() || bytes > (size_t)(firt_double.memory - firt_double.bytes))
    return CUDA_ERROR_OUT_OF_MEMORY;
  allocation *block = add_allocation(bytes, (tick){&the_past, 0});
  block->managed = managed;
  *address = block->address;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) { return allocate_now(dptr, bytesize, false); }

// The host cannot follow these addresses either.
CUresult cuMemAllocManaged(CUdeviceptr *dptr, size_t bytesize, unsigned flags) {
  (void)flags; // they choose only which streams may use it at first
  return allocate_now(dptr, bytesize, true);
}

CUresult cuMemAllocAsync(CUdeviceptr *dptr, size_t bytesize, CUstream hStream) {
  ENTER();
  TRY(double_resolve(&hStream));
  if (!hStream->capture)
    return double_reject(CUDA_ERROR_INVALID_VALUE, "only a captured allocation is modelled");
  allocation *block = add_allocation(bytesize, (tick){&the_past, 0});
  block->of_a_graph = true;
  *dptr = block->address;
  return CUDA_SUCCESS;
}

// Stricter than a driver, which would wait: it stands for an allocator that reuses the memory at once.
CUresult cuMemFree(CUdeviceptr dptr) {
  LOCK();
  allocation *block = find(dptr);
  if (!block || block->address != dptr || block->freed)
    return double_fault(CUDA_ERROR_INVALID_VALUE, "a free of no allocation");
  if (!double_clock_is_done(&block->uses))
    return double_fault(CUDA_ERROR_INVALID_VALUE, "a free of memory that queued work uses");
  drop_contents(block);
  note_free(block);
  return INTERCEPT();
}

// Pinned memory

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags) {
  ENTER_UNSAFE();
  (void)Flags; // they change only speed and reach
  pinned_block *block = double_resize(NULL, sizeof *block + bytesize);
  block->next = pinned_blocks;
  block->bytes = bytesize;
  pinned_blocks = block;
  firt_double.pinned_bytes += (int64_t)bytesize;
  *pp = block->contents;
  return CUDA_SUCCESS;
}

static pinned_block **find_pinned(const void *address) {
  pinned_block **place = &pinned_blocks;
  while (*place && (uintptr_t)address - (uintptr_t)(*place)->contents >= (*place)->bytes)
    place = &(*place)->next;
  return place;
}

void double_end_pinned(void) {
  while (pinned_blocks) {
    pinned_block *block = pinned_blocks;
    pinned_blocks = block->next;
    firt_double.pinned_bytes -= (int64_t)block->bytes;
    free(block);
  }
}

// Pointers

static CUresult read_attribute(CUpointer_attribute attribute, void *value, CUdeviceptr address) {
  const allocation *block = find(address);
  if (block && (block->freed || block->of_a_graph)) block = NULL;
  const void *host;
  memcpy((void *)&host, &address, sizeof host);
  unsigned host_type = *find_pinned(host) ? CU_MEMORYTYPE_HOST : 0;
  switch (attribute) {
  case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)value = block ? CU_MEMORYTYPE_DEVICE : host_type; break;
  case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)value = block && block->managed; break;
  case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = block ? block->device : CU_DEVICE_INVALID; break;
  case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)value = block ? block->address : 0; break;
  case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)value = block ? block->bytes : 0; break;
  default:
    return double_reject(CUDA_ERROR_INVALID_VALUE, "pointer attribute %d is not modelled", (int)attribute);
  }
  return CUDA_SUCCESS;
}

// NOLINTNEXTLINE(readability-non-const-parameter): the driver's signature
CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute *attributes, void **data,
                                CUdeviceptr ptr) {
  BEGIN();
  for (unsigned i = 0; i < numAttributes; i++) TRY(read_attribute(attributes[i], data[i], ptr));
  return CUDA_SUCCESS;
}

// Copies

// Pageable memory is read by the call, and pinned memory when the copy runs.
CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount, CUstream hStream) {
  ENTER();
  work upload = {.kind = UPLOAD, .to = dstDevice, .bytes = ByteCount, .data_size = ByteCount};
  *(*find_pinned(srcHost) ? &upload.host : &upload.data) = (void *)srcHost;
  return double_submit(hStream, &upload);
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream) {
  ENTER();
  return double_submit(hStream,
                       &(work){.kind = DOWNLOAD, .host = dstHost, .from = srcDevice, .bytes = ByteCount});
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream) {
  ENTER();
  if (dstDevice < srcDevice + ByteCount && srcDevice < dstDevice + ByteCount)
    return double_fault(CUDA_ERROR_INVALID_VALUE, "a copy overlaps itself");
  return double_submit(hStream,
                       &(work){.kind = COPY, .to = dstDevice, .from = srcDevice, .bytes = ByteCount});
}

CUresult cuMemcpyHtoD(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount) {
  TRY(cuMemcpyHtoDAsync(dstDevice, srcHost, ByteCount, NULL));
  return cuStreamSynchronize(NULL);
}

CUresult cuMemcpyDtoH(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount) {
  TRY(cuMemcpyDtoHAsync(dstHost, srcDevice, ByteCount, NULL));
  return cuStreamSynchronize(NULL);
}

static CUresult set(CUdeviceptr to, void *pattern, size_t size, size_t count, CUstream stream) {
  if (to % size != 0) return double_reject(CUDA_ERROR_INVALID_VALUE, "a memset is not aligned");
  if (count == 0) return CUDA_SUCCESS;
  return double_submit(
      stream, &(work){.kind = SET, .to = to, .bytes = size * count, .data = pattern, .data_size = size});
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  ENTER();
  return set(dstDevice, &uc, sizeof uc, N, hStream);
}

CUresult cuMemsetD16Async(CUdeviceptr dstDevice, unsigned short us, size_t N, CUstream hStream) {
  ENTER();
  return set(dstDevice, &us, sizeof us, N, hStream);
}

CUresult cuMemsetD32Async(CUdeviceptr dstDevice, unsigned ui, size_t N, CUstream hStream) {
  ENTER();
  return set(dstDevice, &ui, sizeof ui, N, hStream);
}
