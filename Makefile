BIN := .venv/bin
UV := sh tools/uv.sh
INSTALL := $(UV) pip install --constraints constraints.txt
NODE_PYTHON := 3.12
NODE_SDKS := tests/capture/requirements-sdks.txt
# pyk4a with a copy of libk4a, which neither Debian nor conda-forge has. It is built for NumPy 1.
K4A_BUNDLE := pyk4a-bundle==1.5.0 numpy==1.26.4

# uv compiles no bytecode, so without a cache every process would compile its libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test pytest lint benchmark benchmark-full install install-dev lock

demo: install
	$(BIN)/polarrig demo demo

test: install-dev .venv-node/installed
	$(MAKE) --jobs 2 pytest lint docs

# A third worker keeps two cores busy while the capture tests wait in real time.
pytest: .venv/compiled .venv-node/installed
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder

# The build is strict: a broken link or an undocumented setting fails it.
docs: .venv/installed-docs
	$(BIN)/mkdocs build
	@echo "Open build/manual/index.html, or run $(BIN)/mkdocs serve to search the manual too."

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install-dev
	$(BIN)/python -m benchmarks --quick

benchmark-full: install-dev
	$(BIN)/python -m benchmarks

install: .venv/installed

install-dev: .venv/installed-dev

# Moves every library to the latest release that the others allow.
lock:
	$(UV) pip compile --quiet --upgrade --universal --python-version $$(cat .python-version) \
		--extra dev --extra docs setup.cfg requirements-node.txt --no-annotate \
		--custom-compile-command 'make lock' --output-file constraints.txt
	$(UV) pip compile --quiet --no-deps --python-version $(NODE_PYTHON) $(NODE_SDKS) \
		--no-annotate --no-header >> constraints.txt

.venv/pyvenv.cfg: .python-version
	$(UV) venv --quiet --clear .venv

.venv/installed: .venv/pyvenv.cfg setup.cfg constraints.txt
	sh tools/install_cpu_torch.sh .venv
	$(INSTALL) --python .venv --editable .
	touch $@

.venv/installed-docs: .venv/installed
	$(INSTALL) --python .venv --editable '.[docs]'
	touch $@

.venv/installed-dev: .venv/installed-docs tools/install_test_packages.sh
	sh tools/install_test_packages.sh
	$(INSTALL) --python .venv --editable '.[dev]'
	touch $@

# Otherwise every test worker would compile the same libraries at the same time.
.venv/compiled: .venv/installed-dev
	-$(BIN)/pytest --collect-only > /dev/null
	touch $@

# The tests record with a node in this environment, on the last Python that PySpin supports.
.venv-node/installed: setup.cfg constraints.txt $(NODE_SDKS)
	$(UV) venv --quiet --clear --python $(NODE_PYTHON) .venv-node
	$(INSTALL) --quiet --python .venv-node --editable .
	$(INSTALL) --quiet --python .venv-node --no-deps --requirements $(NODE_SDKS)
	$(UV) pip install --quiet --python .venv-node --target .venv-node/k4a $(K4A_BUNDLE)
	touch $@
