# make          builds ./fi, after getting what is missing
# make run      runs examples/attention.lua
# make test     runs the specs; SPECS='spec/cli_spec.lua --filter exit' chooses some
# make lint     runs the formatters' checks, the linters and the type checkers
# make dist     fills dist/, which runs scripts and specs on a machine with no Lua and no network
# make setup    only gets what is missing
# make clean    removes what was built, and keeps .deps/
#
# SANITIZE=1 builds with ASan and UBSan, in a folder of its own. B=folder chooses the build folder.

ifeq ($(SANITIZE),1)
B ?= build/sanitize
CFLAGS ?= -O1 -g
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
endif
B ?= build
CFLAGS ?= -O2 -g
JOBS ?= $(shell nproc)

quote = '$(subst ','\'',$1)'
files = $(sort $(shell find $1 -type f -name '$2' 2>/dev/null))
objects = $(patsubst %.c,$(B)/obj/%.o,$(call files,$1,*.c))

# clang-tidy and clangd read compile_flags.txt too.
SOURCE_FLAGS := $(shell cat compile_flags.txt) $(call quote,-DFIRT_DEPS_DIR="$(CURDIR)/.deps")
COMPILE := $(CC) $(SOURCE_FLAGS) -fPIC -fno-semantic-interposition -pthread $(SANITIZERS) $(CPPFLAGS) $(CFLAGS)
LINK := $(CC) -pthread $(SANITIZERS) $(CFLAGS) $(LDFLAGS)

# All but libc is linked statically, so that fi runs where these are not installed. All of Lua's API is
# exported for C modules; nothing else is, so that nothing of ours can replace a symbol of the driver's.
FIRT_LIBS := -l:libxxhash.a -ldl -lm
LUA_LIBS := -Wl,--whole-archive -l:liblua5.4.a -Wl,--no-whole-archive '-Wl,--export-dynamic-symbol=lua*'
EDIT_LIBS := -l:libedit.a -l:libtinfo.a -l:libbsd.a

KERNEL_FILES := $(call files,kernels,[!.]*)
LUA_FILES := $(call files,lua,*.lua) .deps/lua/argparse.lua .deps/lua/dkjson.lua
FIRT_OBJECTS := $(call objects,runtime/core runtime/jit runtime/ops) $(B)/embedded/kernels.o
FI_OBJECTS := $(call objects,runtime/bind runtime/cli) $(B)/embedded/lua.o
DOUBLE_OBJECTS := $(call objects,spec/double)
C_TESTS := $(patsubst spec/c/%.c,$(B)/spec/%,$(wildcard spec/c/*_test.c))
CHECK_OBJECTS := $(filter-out %_test.o,$(call objects,spec/c))

.PHONY: all setup run programs test lint dist clean FORCE
.DELETE_ON_ERROR:
.SECONDARY: $(call objects,spec/c)
MAKEFLAGS += --no-builtin-rules
# V=1 shows the commands.
show = $(if $(V),,@echo '  $1 $@';) mkdir -p $(@D);

all: $(if $(SANITIZERS),$(B)/fi,fi)

fi: $(B)/fi FORCE
	@cmp -s $< $@ || cp --remove-destination $< $@

setup:
	@scripts/setup.sh

run: all
	$(B)/fi examples/attention.lua

programs: $(B)/fi $(B)/double/libcuda.so.1 $(C_TESTS) $(B)/bare_launch
	@scripts/setup.sh specs

test: all programs
	$(B)/fi spec/run.lua --jobs $(JOBS) $(SPECS)

lint:
	@scripts/lint.sh

dist: programs
	@scripts/dist.sh $(B) dist

clean:
	rm -rf $(B) fi dist

$(B)/fi: $(FI_OBJECTS) $(B)/libfirt.a $(B)/files.txt
	$(call show,link) $(LINK) -o $@ $(FI_OBJECTS) $(B)/libfirt.a $(LUA_LIBS) $(EDIT_LIBS) $(FIRT_LIBS)

$(B)/libfirt.a: $(FIRT_OBJECTS) $(B)/files.txt
	$(call show,pack) rm -f $@; $(AR) qcs $@ $(FIRT_OBJECTS)

$(B)/double/libcuda.so.1: $(DOUBLE_OBJECTS)
	$(call show,link) $(LINK) -shared -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic -o $@ $^ -ldl -lm

$(B)/spec/libcheck.a: $(CHECK_OBJECTS)
	$(call show,pack) rm -f $@; $(AR) qcs $@ $^

$(B)/spec/%_test: $(B)/obj/spec/c/%_test.o $(B)/spec/libcheck.a $(B)/libfirt.a
	$(call show,link) $(LINK) -o $@ $^ $(FIRT_LIBS)

$(B)/bare_launch: $(B)/obj/scripts/limits/bare_launch.o
	$(call show,link) $(LINK) -o $@ $^ -ldl

$(B)/obj/%.o: %.c $(B)/flags.txt
	$(call show,compile) $(COMPILE) -MMD -MP -c -o $@ $<

$(B)/embedded/%.o: $(B)/embedded/%.c runtime/core/embedded.h $(B)/flags.txt
	$(call show,compile) $(COMPILE) -c -o $@ $<

$(B)/embedded/kernels.c: scripts/embed.sh $(KERNEL_FILES) $(B)/files.txt
	$(call show,embed) $< firt_kernel_files kernels $(KERNEL_FILES) >$@

$(B)/embedded/lua.c: scripts/embed.sh $(LUA_FILES) $(B)/files.txt
	$(call show,embed) $< firt_lua_files lua $(LUA_FILES) >$@

.deps/lua/argparse.lua .deps/lua/dkjson.lua: | setup ;

# These two change only when their text does, so that a new flag or a deleted file rebuilds what it affects.
record = @mkdir -p $(@D); text=$(call quote,$1); [ "$$text" = "$$(cat $@ 2>/dev/null)" ] || printf '%s\n' "$$text" >$@

$(B)/flags.txt: FORCE | setup
	$(call record,$(COMPILE) $(LINK))

$(B)/files.txt: FORCE
	$(call record,$(FIRT_OBJECTS) $(FI_OBJECTS) $(KERNEL_FILES) $(LUA_FILES))

-include $(call files,$(B)/obj,*.d)
