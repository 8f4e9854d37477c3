// Environment variables, and what a host has put in their place with firt_jit_configure().
#ifndef FIRT_JIT_SETTINGS_H
#define FIRT_JIT_SETTINGS_H

// NULL if it is unset or empty. The text outlives later calls of firt_jit_configure().
const char *firt_setting(const char *name);

#endif
