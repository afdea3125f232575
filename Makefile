# The newest that works, since Python 3.11 holds JAX at a slower release.
PYTHON ?= $(shell for name in python3.14 python3.13 python3.12 python3.11 python3; do \
	$$name -c 'import ensurepip' 2>/dev/null && break; done; echo $$name)
VENV ?= .venv
# For an NVIDIA card: make quickstart EXTRAS=test,cuda
EXTRAS ?= test

comma := ,
INSTALLED := $(VENV)/.installed-$(subst $(comma),-,$(EXTRAS))

.PHONY: quickstart test docs install

quickstart: $(INSTALLED)
	$(VENV)/bin/python train.py --config configs/quickstart.py

test: $(INSTALLED)
	$(VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile $(PYTEST_FLAGS)

docs: $(INSTALLED)
	@$(VENV)/bin/python -c 'import mkdocs' 2>/dev/null || $(VENV)/bin/python -m pip install --quiet --editable '.[docs]'
	$(VENV)/bin/python -m mkdocs build --strict

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
