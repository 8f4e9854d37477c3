# Installs and source packages. docs/install.md describes them.

PREFIX ?= /usr/local
URL ?= git+file://$(CURDIR)
ROCKSPEC := fi-$(VERSION)-1.rockspec

# Paths are taken as they were typed, so that a $ in one is not a variable.
as_typed = $(if $(filter file,$(origin $1)),$($1),$(value $1))
destination = $(call quote,$(call as_typed,DESTDIR)$(call as_typed,PREFIX))

.PHONY: install uninstall install-rock archive rockspec

install: $(B)/fi $(LIBRARIES)
	@packaging/install.sh tree $(destination) $(B) $(VERSION)

install-rock: $(B)/fi $(B)/fi.so
	@packaging/install.sh rock $(destination) $(B) $(VERSION)

uninstall:
	@packaging/install.sh remove $(destination)

archive:
	@packaging/archive.sh fi-$(VERSION) $(B)

rockspec:
	@mkdir -p $(B)
	@packaging/rockspec.sh $(ROCKSPEC) $(call quote,$(call as_typed,URL)) >$(B)/$(ROCKSPEC)
	@echo $(B)/$(ROCKSPEC)
