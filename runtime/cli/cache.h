// --list-cache and --clear-cache.
#ifndef FIRT_CLI_CACHE_H
#define FIRT_CLI_CACHE_H

#include "firt.h"

firt_status firt_cli_list_cache(void);
firt_status firt_cli_clear_cache(void);

#endif
