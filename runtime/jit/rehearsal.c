// Running the real ops on a stand-in makes a list of kernels out of any script, and leaves each op the only
// place that knows its kernels' names.
#include "jit/rehearsal.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"
#include "core/stand_in.h"
#include "jit/digest.h"

enum { MOST_WORKERS = 256 };

// Notes last as long as the process.
typedef struct note {
  struct note *next;
  firt_digest digest;
  firt_source source;
  const char *words[]; // what the source points to: its two lists, and then all its strings
} note;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static note *notes;
static _Atomic int rehearsed_arch;

firt_status firt_rehearse(int arch) {
  FIRT_TRY(firt_stand_in(arch));
  rehearsed_arch = arch;
  return FIRT_OK;
}

bool firt_is_rehearsing(void) { return rehearsed_arch != 0; }

static firt_status check_rehearsing(void) {
  return firt_is_rehearsing() ? FIRT_OK : firt_refuse("there is no rehearsal; firt_rehearse() begins one");
}

// Notes

typedef struct measure {
  firt_digest digest;
  size_t words, bytes;
} measure;

static void measure_string(measure *measure, const char *text) {
  firt_digest_add_string(&measure->digest, text ? text : "");
  measure->bytes += text ? strlen(text) + 1 : 0;
}

static void measure_list(measure *measure, const char *const *list) {
  for (; list && *list; list++, measure->words++) measure_string(measure, *list);
  firt_digest_add_number(&measure->digest, (int64_t)++measure->words);
}

static measure measure_source(const firt_source *source) {
  measure measure = {.digest = {(uint64_t)source->arch, 2 * (uint64_t)source->profile + source->wants_ptx}};
  measure_string(&measure, source->text);
  measure_string(&measure, source->name);
  measure_string(&measure, source->file);
  measure_list(&measure, source->options);
  measure_list(&measure, source->folders);
  return measure;
}

typedef struct room {
  const char **words;
  char *bytes;
} room;

static const char *copy_string(room *room, const char *text) {
  if (!text) return NULL;
  const char *copy = room->bytes;
  room->bytes = stpcpy(room->bytes, text) + 1;
  return copy;
}

static const char *const *copy_list(room *room, const char *const *list) {
  const char **copy = room->words;
  for (; list && *list; list++) *room->words++ = copy_string(room, *list);
  *room->words++ = NULL;
  return copy;
}

static note *new_note(const firt_source *source, measure measure) {
  note *made = malloc(sizeof *made + measure.words * sizeof *made->words + measure.bytes);
  if (!made) return NULL;
  *made = (note){.digest = measure.digest, .source = *source};
  room room = {made->words, (char *)(made->words + measure.words)};
  made->source.text = copy_string(&room, source->text);
  made->source.name = copy_string(&room, source->name);
  made->source.file = copy_string(&room, source->file);
  made->source.options = copy_list(&room, source->options);
  made->source.folders = copy_list(&room, source->folders);
  return made;
}

firt_status firt_rehearsal_add(const firt_source *source) {
  measure measure = measure_source(source);
  pthread_mutex_lock(&lock);
  note **link = &notes;
  while (*link && !firt_digest_equal((*link)->digest, measure.digest)) link = &(*link)->next;
  if (!*link) *link = new_note(source, measure);
  bool noted = *link != NULL;
  pthread_mutex_unlock(&lock);
  return noted ? FIRT_OK : firt_out_of_host_memory();
}

firt_status firt_rehearsal_note(const firt_recorded_kernel *kernel) {
  firt_recorded_kernel given;
  FIRT_TRY(check_rehearsing());
  FIRT_REQUIRE(kernel);
  FIRT_TRY(firt_read_options("kernel", kernel, &given, sizeof given));
  FIRT_REQUIRE(kernel->name);
  FIRT_REQUIRE(kernel->source);
  return firt_rehearsal_add(&(firt_source){.text = given.source,
                                           .name = given.name,
                                           .arch = rehearsed_arch,
                                           .options = given.flags,
                                           .folders = given.include,
                                           .file = given.file,
                                           .profile = given.profile,
                                           .wants_ptx = given.ptx,
                                           .stays_optimised = given.optimised});
}

// Compiling

typedef struct work {
  const char *folder;
  note **next;
  int64_t taken;
  firt_status status; // of the first failure, after which no more is taken
  char *message;
} work;

static const note *take(work *work, firt_status last) {
  pthread_mutex_lock(&lock);
  if (last != FIRT_OK && work->status == FIRT_OK) {
    work->status = last;
    work->message = strdup(firt_last_error());
  }
  note *taken = work->status == FIRT_OK ? *work->next : NULL;
  if (taken) {
    work->next = &taken->next;
    work->taken++;
  }
  pthread_mutex_unlock(&lock);
  return taken;
}

static void *compile_notes(void *argument) {
  work *work = argument;
  const note *note = take(work, FIRT_OK);
  while (note) note = take(work, firt_compile_ahead(&note->source, work->folder));
  return NULL;
}

static int count_cores(void) {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

firt_status firt_rehearsal_compile(const char *folder, int64_t *kernels) {
  FIRT_TRY(check_rehearsing());
  FIRT_REQUIRE(folder);
  FIRT_REQUIRE(kernels);
  if (!*folder) return firt_refuse("the folder's name is empty");
  work work = {.folder = folder, .next = &notes};
  pthread_t helpers[MOST_WORKERS];
  int count = 0, cores = count_cores();
  while (count + 1 < cores && count < MOST_WORKERS &&
         pthread_create(&helpers[count], NULL, compile_notes, &work) == 0)
    count++;
  compile_notes(&work);
  while (count > 0) pthread_join(helpers[--count], NULL);
  if (work.status != FIRT_OK) firt_set_error("%s", work.message ? work.message : "out of host memory");
  free(work.message);
  *kernels = work.taken;
  return work.status;
}
