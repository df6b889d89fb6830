PYTHON ?= python3
DATA ?= ../shared/data
BIN := .venv/bin

.PHONY: install quickstart test lint bench vllm-cpu test-vllm

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test,beaker]'
	touch $@

quickstart: install
	$(BIN)/open-rl train configs/quickstart.yaml $(ARGS)

test: install
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.against_trl $(DATA) $(ARGS)
	$(BIN)/python -m benchmarks.limits $(DATA)

vllm-cpu: .venv-vllm/installed

.venv-vllm/installed: pyproject.toml constraints-vllm.txt scripts/build_vllm_cpu.sh
	PYTHON=$(PYTHON) scripts/build_vllm_cpu.sh .venv-vllm
	touch $@

test-vllm: vllm-cpu
	.venv-vllm/bin/pytest -q -m vllm tests/real_vllm $(ARGS)
