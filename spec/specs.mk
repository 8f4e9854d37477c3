# The specs, and the programs that they and the benchmarks run.

C_TEST_SOURCES := $(call files,spec,*_test.c)
C_TESTS := $(C_TEST_SOURCES:%.c=$(B)/%)
CHECK_OBJECTS := $(patsubst %.c,$(B)/obj/%.o,$(wildcard spec/support/*.c))
FAILURE_TEST := $(B)/spec/bind/failure_test
EXAMPLES := $(patsubst %.c,$(B)/%,$(wildcard examples/*.c))
LUA_EXAMPLES := $(patsubst %.c,$(B)/%,$(shell grep -ls firt_lua.h examples/*.c))
RELEASE_PROGRAMS := $(addprefix $(B)/release/,decode reload_host old_layouts new_layouts)
THREADED_TESTS := $(shell grep -l pthread_create $(C_TEST_SOURCES))

.PHONY: programs test test-threads test-failures dist
.SECONDARY: $(call objects,spec examples)

programs: $(B)/fi $(LIBRARIES) $(B)/double/libcuda.so.1 $(B)/double/nvtx_tool.so $(B)/double/nccl.so $(C_TESTS) $(EXAMPLES) $(B)/bare_launch \
    $(RELEASE_PROGRAMS)
	@scripts/setup.sh specs

test: all programs
	$(B)/fi spec/run.lua --jobs $(JOBS) $(SPECS)

# The C tests with "thread" in their names, for SANITIZE=thread.
test-threads: $(B)/fi $(B)/double/libcuda.so.1 $(THREADED_TESTS:%.c=$(B)/%)
	$(B)/fi spec/run.lua --jobs $(JOBS) --filter thread $(THREADED_TESTS)

# Fails every allocation and driver call of spec/bind/failure_test.c, not one of each call site. It takes minutes.
test-failures: $(FAILURE_TEST) $(B)/double/libcuda.so.1 $(B)/double/nccl.so
	FIRT_FAILURES=all FIRT_BUILD=$(B) FIRT_CACHE_DIR="$${FIRT_CACHE_DIR:-$(B)/cache}" $<

dist: programs
	@scripts/make/dist.sh $(B) dist

$(B)/double/libcuda.so.1: $(call objects,spec/support/double)
	$(call show,link) $(LINK) -shared -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic -o $@ $^ $(SYSTEM_LIBS)

$(B)/double/nvtx_tool.so: $(call objects,spec/support/nvtx)
	$(call show,link) $(LINK) -shared -o $@ $^

$(B)/double/nccl.so: $(call objects,spec/support/nccl)
	$(call show,link) $(LINK) -shared -o $@ $^ $(SYSTEM_LIBS)

$(B)/spec/libcheck.a: $(CHECK_OBJECTS)
	$(call show,pack) rm -f $@; $(AR) qcs $@ $^

$(B)/spec/bind/%_test: $(B)/obj/spec/bind/%_test.o $(B)/spec/libcheck.a $(B)/libfirt-lua.a $(B)/libfirt.a
	$(call show,link) $(LINK) -o $@ $^ $(LUA_LIBS) $(SYSTEM_LIBS)

$(FAILURE_TEST): $(B)/obj/spec/bind/failure_test.o $(call objects,spec/support/failure) $(B)/spec/libcheck.a \
    $(B)/libfirt-lua.a $(B)/libfirt.a
	$(call show,link) $(LINK) -Wl,--wrap=mmap,--wrap=pthread_create -o $@ $^ $(LUA_LIBS) $(SYSTEM_LIBS)

$(B)/spec/%_test: $(B)/obj/spec/%_test.o $(B)/spec/libcheck.a $(B)/libfirt.a
	$(call show,link) $(LINK) -o $@ $^ $(SYSTEM_LIBS)

# Examples are built as a user would: against the public headers and the shared libraries.
$(B)/obj/examples/%.o: private COMPILE := $(filter-out -Iruntime -Ikernels -Ispec/%,$(COMPILE))
$(LUA_EXAMPLES): $(B)/libfirt-lua.so
$(LUA_EXAMPLES): private HOST_LIBS := $(LUA_LIBS)
$(EXAMPLES): $(B)/%: $(B)/obj/%.o $(B)/libfirt.so
	$(call show,link) $(LINK) '-Wl,-rpath,$$ORIGIN/..' -o $@ $^ $(HOST_LIBS) $(SYSTEM_LIBS)

# For spec/project/release_spec.lua: hosts that are compiled against the last release's headers, and run on this library.
RELEASE_COMPILE := $(filter-out -Iruntime% -Ikernels -Ispec/%,$(COMPILE)) -Ispec/release/include
$(B)/release/reload_host: $(B)/libfirt-lua.so
$(B)/release/reload_host: private HOST_LIBS := $(LUA_LIBS)
$(B)/release/%: spec/release/examples/%.c $(B)/libfirt.so $(B)/flags.txt
	$(call show,link) $(RELEASE_COMPILE) $(LDFLAGS) '-Wl,-rpath,$$ORIGIN/..' -o $@ $(filter-out %.txt,$^) \
	  $(HOST_LIBS) $(SYSTEM_LIBS)

$(B)/release/old_layouts: $(wildcard spec/release/include/*.h)
$(B)/release/new_layouts: $(wildcard runtime/include/*.h)
$(B)/release/old_layouts $(B)/release/new_layouts: spec/release/layouts.lua | $(B)/fi
	$(call show,link) $(B)/fi $< $(filter %.h,$^) | $(CC) -w -I$(dir $(firstword $(filter %.h,$^))) -o $@ -x c -

$(B)/bare_launch: $(B)/obj/scripts/lib/limits/bare_launch.o $(B)/libfirt.so
	$(call show,link) $(LINK) '-Wl,-rpath,$$ORIGIN' -o $@ $^ $(SYSTEM_LIBS)
