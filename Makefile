# Every target does its own set-up, in .venv and .cache.
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
# The tests start hundreds of interpreters, which would each compile every module again.
unexport PYTHONDONTWRITEBYTECODE

NATIVE := CMakeLists.txt pyproject.toml $(shell find plugins -type f)
CXX_FILES = $(shell find plugins tests export prae_deploy -regex '.*\.\(h\|cpp\|cu\|cuh\)')

TIERS := sanitizers arm exporters tensorrt install web published manual
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-heavy $(TIERS:%=test-%) lint format benchmark gpu-check gpu-kit clean

demo: $(VENV)/installed
	$(BIN)/prae-deploy demo

test: $(VENV)/dev
	$(PYTEST) -m "not gpu $(TIERS:%=and not %)" $(ARGS)

$(TIERS:%=test-%): test-%: $(VENV)/dev
	tests/install_tools.sh $*
	$(PYTEST) -m $* $(ARGS)

# The heavier tiers share one run, so that all cores stay busy.
test-heavy: $(VENV)/dev
	tests/install_tools.sh $(TIERS)
	$(PYTEST) -m "gpu $(TIERS:%=or %)" $(ARGS)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

benchmark: $(VENV)/dev
	$(BIN)/python -m benchmarks.speed $(ARGS)

# Needs no network, so it uses the machine's Python as it is: docs/gpu.md lists what that must have.
gpu-check: export PATH := $(subst $(abspath $(BIN)):,,$(PATH))
gpu-check:
	PYTHONPATH=$(abspath .cache/gpu-kit/packages):$$PYTHONPATH $(or $(PYTHON),python3) -m benchmarks.gpu_check $(ARGS)

# Run where there is a network. It fills .cache/gpu-kit, to be copied to the GPU machine.
gpu-kit:
	$(or $(PYTHON),python3) tests/tensorrt/fetch.py --headers-only
	$(or $(PYTHON),python3) -m pip install --quiet --upgrade --target .cache/gpu-kit/packages \
		--python-version $(or $(GPU_PYTHON_VERSION),3.12) --only-binary :all: msgspec
	$(if $(DATA),mkdir -p .cache/gpu-kit/models .cache/gpu-kit/coco/images)
	$(if $(DATA),cp -f $(DATA)/models/yolov5n.onnx $(DATA)/models/yolov8n.onnx .cache/gpu-kit/models)
	$(if $(DATA),find $(DATA)/coco/images -name '*.jpg' | sort | head -20 | xargs cp -ft .cache/gpu-kit/coco/images)

clean:
	rm -rf $(VENV) build gpu-report prae_deploy/*.so

$(VENV)/pyvenv.cfg:
	@python=$(or $(PYTHON),$$(tools/find_python.sh)) && "$$python" -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"

$(VENV)/installed: $(NATIVE) | $(VENV)/pyvenv.cfg
	@tools/find_python.sh $(BIN)/python >/dev/null
	$(BIN)/pip install --quiet --editable ".[cpu]" $(BUILD_OPTIONS)
	touch $@

$(VENV)/tools: pyproject.toml | $(VENV)/installed
	$(BIN)/pip install --quiet --no-compile --group dev
	$(BIN)/pip install --quiet --no-compile --no-deps --group peers
	touch $@

# The driver compiles this PTX for any GPU.
$(VENV)/dev: BUILD_OPTIONS = --no-compile -Ccmake.define.PRAE_WERROR=ON \
	-Ccmake.define.CMAKE_CUDA_ARCHITECTURES=75-virtual
$(VENV)/dev: $(VENV)/installed $(VENV)/tools
	touch $@
