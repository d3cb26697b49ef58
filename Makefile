VENV ?= .venv
BIN := $(abspath $(VENV))/bin
