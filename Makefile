# make            builds ./fi and the libraries, after getting what is missing
# make run        runs examples/attention.lua
# make test       runs the specs; SPECS='spec/cli --filter exit' chooses some
# make lint       runs the formatters' checks, the linters and the type checkers
# make fuzz       fuzzes the parsers; spec/fuzz/fuzz.mk has its options
# make kernels    compiles kernels ahead of time into KERNELS (build/kernels), for ARCHS="80 90a", from LIST
# make install    installs under PREFIX (/usr/local) and DESTDIR; make uninstall undoes it
# make archive    packs the sources; make rockspec URL=... writes a rockspec for a git URL
# make python     builds the package firt into build/python; make test-python tests it, and make wheel packs it
# make dist       fills dist/, which runs scripts and specs on a machine with no Lua and no network
# make setup      only gets what is missing
# make clean      removes what was built, and keeps .deps/
#
# BUILD=Release, RelWithDebInfo or Debug picks the host's flags and the kernels' default profile.
# SANITIZE=1 builds with ASan and UBSan, and SANITIZE=thread with TSan, each in a folder of its own.
# B=folder chooses the build folder. V=1 shows the commands.

quote = '$(subst ','\'',$1)'

PROFILES := release relwithdebinfo debug
PROFILE := $(filter $(PROFILES),$(shell printf %s $(call quote,$(or $(BUILD),release)) | tr 'A-Z ' 'a-z_'))
ifeq ($(PROFILE)$(origin BUILD),environment) # where cross compilers keep a machine's name
PROFILE := release
else ifeq ($(PROFILE),)
$(error BUILD is '$(BUILD)', but must be Release, RelWithDebInfo or Debug)
endif
ifeq ($(filter release,$(PROFILE))$(strip $(ARCHS))$(filter kernels,$(MAKECMDGOALS)),kernels)
$(error BUILD=$(BUILD) needs ARCHS, such as ARCHS="80 90a": debug code for every target is huge)
endif
CFLAGS_release := -O2
CFLAGS_relwithdebinfo := -O2 -g
CFLAGS_debug := -O0 -g

ifeq ($(SANITIZE),1)
B ?= build/sanitize
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
else ifeq ($(SANITIZE),thread)
B ?= build/thread
SANITIZERS := -fsanitize=thread
endif
B ?= build
CFLAGS ?= $(if $(SANITIZERS),-O1 -g,$(CFLAGS_$(PROFILE)))
KERNELS ?= $(B)/kernels
JOBS ?= $(shell nproc)

VERSION := $(shell sed -n 's/^.define FIRT_VERSION "\(.*\)"/\1/p' runtime/include/firt.h)
# The number in the sonames. Raise it when a program built against the last release would break.
ABI := 0

files = $(sort $(shell find $1 -type f -name '$2' 2>/dev/null))
objects = $(patsubst %.c,$(B)/obj/%.o,$(call files,$1,*.c))
show = $(if $(V),,@echo '  $1 $@';) mkdir -p $(@D);

# clang-tidy and clangd read compile_flags.txt too. The prefix map keeps this folder's name out of the results.
export PWD := $(CURDIR)
SOURCE_FLAGS := $(shell cat compile_flags.txt) $(call quote,-ffile-prefix-map=$(CURDIR)=.) -DFIRT_BUILD_PROFILE=$(PROFILE)
COMPILE := $(CC) $(SOURCE_FLAGS) -fPIC -fno-semantic-interposition -fno-plt -ffunction-sections -fdata-sections -pthread $(SANITIZERS) $(CPPFLAGS) $(CFLAGS)
LINK := $(CC) -pthread -Wl,--gc-sections $(SANITIZERS) $(CFLAGS) $(LDFLAGS)
# A library exports what its .map lists. It is never unloaded, since the driver and threads hold its callbacks.
LINK_SHARED = $(LINK) -shared -Wl,-Bsymbolic-functions,-z,nodelete,--version-script=$(filter %.map,$^)

# All but libc is linked statically, so that fi runs where these are not installed. All of Lua's API is
# exported for C modules; nothing else is, so that nothing of ours can replace a symbol of the driver's.
SYSTEM_LIBS := -ldl -lm
LUA_LIBS := -Wl,--whole-archive -l:liblua5.4.a -Wl,--no-whole-archive '-Wl,--export-dynamic-symbol=lua*'
EDIT_LIBS := -l:libedit.a -l:libtinfo.a -l:libbsd.a

KERNEL_FILES := $(call files,kernels,[!.]*)
LUA_FILES := $(call files,lua,*.lua) .deps/lua/argparse.lua .deps/lua/dkjson.lua
FIRT_OBJECTS := $(call objects,runtime/base runtime/core runtime/jit runtime/ops) $(B)/embedded/kernels.o
BIND_OBJECTS := $(patsubst %/obj/runtime/bind/zip.o,%/embedded/zip.o,$(call objects,runtime/bind)) $(B)/embedded/lua.o
CLI_OBJECTS := $(call objects,runtime/cli)
LIBRARIES := $(addprefix $(B)/,libfirt.a libfirt.so libfirt-lua.a libfirt-lua.so fi.so)

.PHONY: all setup run kernels lint clean FORCE
.DELETE_ON_ERROR:
MAKEFLAGS += --no-builtin-rules

all: $(if $(SANITIZERS),$(B)/fi,fi) $(LIBRARIES)

fi: $(B)/fi FORCE
	@cmp -s $< $@ || cp --remove-destination $< $@

# The link lets what is built find CCCL and NVRTC, wherever the build folder is.
setup:
	@scripts/setup.sh
	@mkdir -p $(B); [ $(B)/.deps -ef .deps ] || ln -sfnr .deps $(B)/.deps

run: all
	$(B)/fi examples/attention.lua

kernels: $(B)/fi
	$(B)/fi --profile $(PROFILE) --compile-kernels $(call quote,$(KERNELS)) \
	  $(if $(strip $(ARCHS)),--archs $(call quote,$(ARCHS))) $(if $(LIST),-- $(call quote,$(LIST)))

lint:
	@scripts/lint.sh

clean:
	rm -rf $(B) fi dist

# runtime/cli/call.c follows coroutines, so that Ctrl-C can stop them.
$(B)/fi: $(CLI_OBJECTS) $(B)/libfirt-lua.a $(B)/libfirt.a
	$(call show,link) $(LINK) -Wl,--wrap=lua_resume -o $@ $^ $(LUA_LIBS) $(EDIT_LIBS) $(SYSTEM_LIBS)

$(B)/libfirt.a: $(FIRT_OBJECTS)
$(B)/libfirt-lua.a: $(BIND_OBJECTS)
$(B)/libfirt.a $(B)/libfirt-lua.a: $(B)/files.txt
	$(call show,pack) rm -f $@; $(AR) qcs $@ $(filter %.o,$^)

$(B)/libfirt.so.$(ABI): $(FIRT_OBJECTS) $(B)/firt.map $(B)/files.txt
	$(call show,link) $(LINK_SHARED) -Wl,-soname,$(@F) -o $@ $(FIRT_OBJECTS) $(SYSTEM_LIBS)

$(B)/libfirt-lua.so.$(ABI): $(BIND_OBJECTS) $(B)/firt_lua.map $(B)/libfirt.so
	$(call show,link) $(LINK_SHARED) -Wl,-soname,$(@F) '-Wl,-rpath,$$ORIGIN' -o $@ $(filter-out %.map,$^) -lm

$(B)/libfirt.so $(B)/libfirt-lua.so: %: %.$(ABI)
	@ln -sf $(<F) $@

# The module needs no other file of ours, so a package manager may put it anywhere.
$(B)/fi.so: $(BIND_OBJECTS) $(B)/libfirt.a $(B)/firt_lua.map
	$(call show,link) $(LINK_SHARED) -o $@ $(filter-out %.map,$^) $(SYSTEM_LIBS)

$(B)/firt.map: $(filter-out %/firt_lua.h,$(wildcard runtime/include/*.h))
$(B)/firt_lua.map: runtime/include/firt_lua.h
$(B)/firt.map $(B)/firt_lua.map: scripts/make/exports.sh
	$(call show,list) $< $(filter %.h,$^) >$@

$(B)/obj/%.o: %.c $(B)/flags.txt
	$(call show,compile) $(COMPILE) -MMD -MP -c -o $@ $<

$(B)/embedded/%.o: $(B)/embedded/%.c runtime/base/embedded.h $(B)/flags.txt
	$(call show,compile) $(COMPILE) -c -o $@ $<

# minizip and zlib become local symbols of their one user, so a host needs neither, and may have its own.
$(B)/obj/runtime/bind/zip.o: private COMPILE += -fno-lto
$(B)/embedded/zip.o: $(B)/obj/runtime/bind/zip.o
	$(call show,join) $(LD) -r --wrap=malloc --wrap=free -o $@ $< \
	  $(foreach name,minizip z,"$$($(CC) -print-file-name=lib$(name).a)")
	@objcopy --wildcard --keep-global-symbol='firt_*' $@

$(B)/embedded/kernels.c: scripts/make/embed.sh $(KERNEL_FILES) $(B)/files.txt
	$(call show,embed) $< firt_kernel_files kernels $(KERNEL_FILES) >$@

$(B)/embedded/lua.c: scripts/make/embed.sh $(LUA_FILES) $(B)/files.txt
	$(call show,embed) $< firt_lua_files lua $(LUA_FILES) >$@

.deps/lua/argparse.lua .deps/lua/dkjson.lua: | setup ;

# These two change only when their text does, so that a new flag or a deleted file rebuilds what it affects.
record = @mkdir -p $(@D); text=$(call quote,$1); [ "$$text" = "$$(cat $@ 2>/dev/null)" ] || printf '%s\n' "$$text" >$@

$(B)/flags.txt: FORCE | setup
	$(call record,$(COMPILE) $(LINK))

$(B)/files.txt: FORCE
	$(call record,$(FIRT_OBJECTS) $(BIND_OBJECTS) $(CLI_OBJECTS) $(KERNEL_FILES) $(LUA_FILES))

include spec/specs.mk spec/fuzz/fuzz.mk packaging/packaging.mk packaging/python.mk
-include $(call files,$(B)/obj,*.d)
