#include "cli/cache.h"

#include <stdio.h>
#include <time.h>

typedef struct total {
  long items;
  double bytes;
} total;

static void count_item(void *context, const firt_cache_item *item) {
  total *total = context;
  total->items++;
  total->bytes += (double)item->bytes;
}

static void print_item(void *context, const firt_cache_item *item) {
  char date[32] = "";
  time_t last_use = (time_t)item->last_use;
  struct tm parts;
  if (localtime_r(&last_use, &parts)) strftime(date, sizeof date, "%F %R", &parts);
  printf("%s %8.1f KiB  ", date, (double)item->bytes / 1024);
  if (item->name)
    printf("%-7s %-14s %s\n", item->target, item->profile, item->name);
  else
    printf("%-22s %s\n", "-", item->path);
  count_item(context, item);
}

static void print_total(const char *before, total total) {
  printf("%s%ld item%s, %.1f MiB\n", before, total.items, total.items == 1 ? "" : "s",
         total.bytes / (1 << 20));
}

firt_status firt_cli_list_cache(void) {
  total total = {0};
  firt_status status = firt_cache_list(print_item, &total);
  if (status == FIRT_OK) print_total("", total);
  return status;
}

firt_status firt_cli_clear_cache(void) {
  total total = {0};
  firt_status status = firt_cache_clear(count_item, &total);
  if (status == FIRT_OK) print_total("removed ", total);
  return status;
}
