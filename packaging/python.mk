# The Python package. docs/python.md describes it.

PYTHON ?= python3
PACKAGE := $(B)/python/firt
BRIDGE_OBJECTS := $(call objects,runtime/python)
PACKAGE_LINKS := $(patsubst runtime/python/firt/%,$(PACKAGE)/%,$(wildcard runtime/python/firt/*.py* runtime/python/firt/py.typed))

.PHONY: python python-headers test-python wheel

python: $(PACKAGE)/_bridge.abi3.so $(PACKAGE)/__init__.pyi $(PACKAGE_LINKS)

test-python: python
	PYTHONPATH=$(B)/python $(PYTHON) -m pytest $(TESTS)

wheel: python $(B)/fi
	@$(PYTHON) packaging/wheel_backend.py $(B)

# Any Python's headers give the same module, since it keeps to the limited API.
$(BRIDGE_OBJECTS): private COMPILE += -isystem $(B)/python-include
$(BRIDGE_OBJECTS): | python-headers

python-headers: | setup
	@ln -sfn "$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')" $(B)/python-include
	@[ -f $(B)/python-include/Python.h ] || bash -ec 'source scripts/lib/packages.sh; need_packages python3-dev'

# The system's static Lua is not position-independent, so the package has a copy of the shared one.
$(PACKAGE)/liblua5.4.so.0: | setup
	$(call show,copy) cp -L "$$($(CC) -print-file-name=$(@F))" $@

$(PACKAGE)/_bridge.abi3.so: $(BRIDGE_OBJECTS) $(B)/libfirt-lua.a $(B)/libfirt.a $(PACKAGE)/liblua5.4.so.0 packaging/bridge.map
	$(call show,link) $(LINK_SHARED) '-Wl,-rpath,$$ORIGIN' -o $@ $(filter-out %.map,$^) $(SYSTEM_LIBS)

$(PACKAGE)/__init__.pyi: packaging/stub.pyi.in $(B)/fi
	$(call show,write) { sed 1d $<; $(B)/fi -e 'print(require("fi.python.api").stub())'; } >$@

$(PACKAGE_LINKS): $(PACKAGE)/%: runtime/python/firt/%
	@mkdir -p $(@D); ln -sfr $< $@
