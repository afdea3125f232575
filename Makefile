PYTHON ?= python3
VENV ?= .venv
# For an NVIDIA card: make quickstart EXTRAS=test,cuda
EXTRAS ?= test

comma := ,
INSTALLED := $(VENV)/.installed-$(subst $(comma),-,$(EXTRAS))

.PHONY: quickstart test install

quickstart: $(INSTALLED)
	$(VENV)/bin/python train.py --config configs/quickstart.py

test: $(INSTALLED)
	$(VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile $(PYTEST_FLAGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
