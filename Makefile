PYTHON ?= python3
DATA ?= $(or $(OPEN_RL_DATA),../shared/data)
BIN := .venv/bin

.PHONY: install quickstart test test-slow test-long lint docs bench bench-short vllm-cpu test-vllm test-vllm-families \
	test-gpu-emulated test-cookbook test-frameworks test-libraries test-slurm

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test,beaker,server]'
	touch $@

quickstart: install
	$(BIN)/open-rl train configs/quickstart.yaml $(ARGS)

test: install
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile $(ARGS)

test-slow: install
	$(BIN)/pytest -q -m 'slow and not long' $(ARGS)

test-long: install
	$(BIN)/pytest -q -m long $(ARGS)

# Triton stays off the usual path, since the CPU build of torch is tested without it.
.venv/triton/installed: .venv/installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/triton triton==3.7.1
	touch $@

# Each file patches torch in its own way, so each gets a process.
EMULATED := $(addprefix emulated-,recipes attention meshes h100 pretend_device)
emulated-recipes emulated-attention: export TRITON_INTERPRET := 1
emulated-%: .venv/triton/installed
	PYTHONPATH=.venv/triton $(BIN)/pytest -q tests/emulated/test_$*.py $(ARGS)

# Then what a GPU host runs, at toy size.
test-gpu-emulated: .venv/triton/installed
	$(MAKE) --jobs 2 --output-sync --keep-going $(EMULATED)
	CUDA_VISIBLE_DEVICES= HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -q -m gpu
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m benchmarks.gpu --toy

# The cookbook asks for a renderer package that these recipes do not use, so it comes without its dependencies.
COOKBOOK := tinker-cookbook==0.8.1 blobfile==4.0.0 chz==0.4.0 lxml==6.2.1 pillow==13.0.0 pycryptodomex==3.24.2 \
	pylatexenc==2.11 pyrage==1.4.0 termcolor==3.4.0
.venv/cookbook/installed: .venv/installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/cookbook $(COOKBOOK)
	touch $@

test-cookbook: .venv/cookbook/installed
	PYTHONPATH=$(CURDIR)/.venv/cookbook $(BIN)/pytest -q -m cookbook tests/server $(ARGS)

# These are all that the frameworks need beyond the tests' own packages.
FRAMEWORKS := genai-prices==0.4.2 griffelib==2.5.0 jsonpatch==1.49 jsonpointer==3.13 langchain-anthropic==1.9.3 \
	langchain-core==1.9.8 langchain-openai==1.8.11 langchain-protocol==0.0.22 langgraph==1.3.6 \
	langgraph-checkpoint==4.4.2 langgraph-prebuilt==1.2.0 langgraph-sdk==0.4.17 langsmith==0.18.4 logfire-api==6.3.0 \
	meteorjson==3.13.0 openai-agents==0.30.0 ormsgpack==1.13.1 pydantic-ai-slim==2.85.0 pydantic-graph==2.85.0 \
	requests-toolbelt==1.0.0 smolagents==1.26.0 tenacity==9.2.1 uuid_utils==1.3.0
.venv/frameworks/installed: .venv/installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) $(FRAMEWORKS)
	touch $@

test-frameworks: .venv/frameworks/installed
	PYTHONPATH=$(CURDIR)/.venv/frameworks $(BIN)/pytest -q -m '' tests/frameworks $(ARGS)

# These two conflict with our pins and with each other, so each gets an environment. Their examples are not in their wheels.
OPENENV_REPOSITORY ?= https://github.com/huggingface/OpenEnv
VERIFIERS_REPOSITORY ?= https://github.com/PrimeIntellect-ai/verifiers
define install_library
	rm -rf $(@D)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(1)
	git clone --quiet --no-checkout --filter=blob:none $(2) $(@D)/repository
	git -C $(@D)/repository checkout --quiet $(3) -- $(4)
	touch $@
endef

.venv/libraries/openenv/installed:
	$(call install_library,openenv==0.10.0,$(OPENENV_REPOSITORY),385de5ebb8d08d51d000d7dfc19de5f3c6a9c215,\
		$(addprefix envs/,connect4_env echo_env grid_world_env))

.venv/libraries/verifiers/installed:
	$(call install_library,verifiers==0.4.0 uv,$(VERIFIERS_REPOSITORY),a60a606ecc4d309247edf9ff92c3eabca362781f,\
		$(addprefix environments/,code_golf glossary kuhn_poker scratchpad))

test-libraries: install .venv/libraries/openenv/installed .venv/libraries/verifiers/installed
	$(BIN)/pytest -q -m libraries tests/libraries $(ARGS)

# Its runs stay out of /tmp, which a job of two nodes is refused.
test-slurm: install
	$(BIN)/pytest -q -m slurm --basetemp .venv/slurm-runs tests/cluster $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site needs none of the project's own packages.
.venv/docs/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet mkdocs==1.6.1 mkdocs-material==9.8.3 pymdown-extensions==14.1
	touch $@

docs: .venv/docs/installed
	.venv/docs/bin/mkdocs build

bench: install
	$(BIN)/python -m benchmarks.against_trl $(DATA) $(ARGS)
	$(BIN)/python -m benchmarks.limits $(DATA)
	$(BIN)/python -m benchmarks.supervised

bench-short: install
	$(BIN)/python -m benchmarks.against_trl $(DATA) --workloads ordinary --micro_batch 2 $(ARGS)

vllm-cpu: .venv-vllm/installed

.venv-vllm/installed: pyproject.toml constraints-vllm.txt scripts/build_vllm_cpu.sh
	PYTHON=$(PYTHON) scripts/build_vllm_cpu.sh .venv-vllm
	touch $@

test-vllm: vllm-cpu
	.venv-vllm/bin/pytest -q -m 'vllm and not each_family' tests/real_vllm $(ARGS)

# vLLM's Qwen3.5 imports torchvision, whose usual wheel is built for CUDA. Without its operators, it imports on a CPU.
.venv-vllm/vision/installed: .venv-vllm/installed
	.venv-vllm/bin/python -m pip install --quiet --no-deps --upgrade --target $(@D) torchvision==0.28.0
	: > $(@D)/torchvision/_meta_registrations.py
	: > $(@D)/torchvision/_autograd_registrations.py
	touch $@

test-vllm-families: .venv-vllm/vision/installed
	PYTHONPATH=$(CURDIR)/.venv-vllm/vision .venv-vllm/bin/pytest -q -m each_family tests/real_vllm $(ARGS)
