# Each target installs what it lacks, and says so. The scripts are in .make/.

SHELL := /bin/bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := build
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

TOOLS := $(CURDIR)/.tools
export PATH := $(TOOLS)/go/bin:$(TOOLS)/bin:$(TOOLS)/node_modules/.bin:$(PATH):/usr/sbin:/sbin
unexport GOROOT

GOLANGCI_LINT := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
GENERATORS := github.com/bufbuild/buf/cmd/buf@v1.75.0 \
	google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12 \
	connectrpc.com/connect/cmd/protoc-gen-connect-go@v1.21.1

# The packages whose tests need root, as a regular expression.
ROOT_TESTS := /(pool/driver/(cgroup|firecracker|oci)|lease/broker/clients)$$|/lease/signoff/sandboxes$$|/(lease/cluster|bench/faults)$$
# One package more than there are cores, since most tests also wait for guests.
TESTFLAGS ?= -race -timeout 10m -p $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)
# Firecracker's API spec is not ours to ship. Where this names it, the driver's requests are checked against it.
ifdef FIRECRACKER_API_SPEC
override FIRECRACKER_API_SPEC := $(abspath $(FIRECRACKER_API_SPEC))
export FIRECRACKER_API_SPEC
override TESTFLAGS += -tags apispec
endif
KVM_DRIVERS ?= qemu firecracker
DEPLOY_CHECKS ?= go-install unit image kubernetes

CMD ?= echo "hello from $$(hostname), on Linux $$(uname -r)"; echo residue > /tmp/note
# Make must not expand what the user typed: the guest's shell gets it as it is.
ifneq ($(origin CMD),file)
override CMD := $(value CMD)
endif
export CMD

.PHONY: help build run serve dist test test-kvm test-deploy fuzz bench bench-greedy faults lint generate clean toolchain guests host

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 14

build: toolchain ## Write bin/warmpool and bin/warmpool-agent
	@echo "==> Building bin/warmpool and bin/warmpool-agent (a few minutes the first time)" >&2
	@CGO_ENABLED=0 go build -o bin/ ./cmd/warmpool
	@GOOS=linux GOARCH=amd64 go build -trimpath -ldflags=-s -o bin/ ./cmd/warmpool-agent

run: guests ## Run CMD='…' in a leased microVM, and show the reset and the proofs
	@bin/warmpool run --explain -- sh -c "$$CMD"

# setup says so if the driver is the emulator, which serve takes only by name.
serve: guests ## Keep a pool running on 127.0.0.1:7420; ARGS='--config FILE' adds flags
	@driver=$$(bin/warmpool setup | awk '$$1 == "driver" { print $$2 }'); \
	exec bin/warmpool serve --driver "$$driver" $(ARGS)

dist: build ## Write a .deb and a tarball to dist/
	@.make/dist

test: guests ## Run every test, with the race detector
	@.make/install-packages test
	@.make/install-runsc $(TOOLS)/bin
	@.make/install-libraries $(TOOLS)
	go test $(TESTFLAGS) $$(go list ./... | grep -Ev '$(ROOT_TESTS)')
	go test $(TESTFLAGS) -exec $(CURDIR)/.make/as-root $$(go list ./... | grep -E '$(ROOT_TESTS)')

test-kvm: guests ## Run conformance and signoff on QEMU with KVM and on Firecracker
	@.make/test-kvm $(KVM_DRIVERS)

fuzz: host toolchain ## Fuzz each parser for FUZZTIME (15s); FUZZ=PATTERN picks targets or packages
	@.make/fuzz $(or $(FUZZTIME),15s) '$(FUZZ)' $(ARGS)

bench: guests ## Measure every driver, level and interface beside the peers; ARGS='-row 20s' is quicker
	@.make/install-packages test
	@.make/install-packages bench
	@.make/install-runsc $(TOOLS)/bin
	@.make/install-libraries $(TOOLS)
	go test -exec $(CURDIR)/.make/as-root ./bench/suite -run '^$$' -bench . -benchtime 1x -timeout 0 $(ARGS)

bench-greedy: guests ## Measure one tenant beside another that does its worst; ARGS='-driver qemu-emulated'
	@.make/install-packages test
	@.make/install-runsc $(TOOLS)/bin
	go test -exec $(CURDIR)/.make/as-root ./bench/suite -run '^$$' -bench Greedy -benchtime 1x -timeout 0 -out $(CURDIR)/dist/bench-greedy $(ARGS)

faults: guests ## Run the long fault campaign on three nodes; FAULTS=550 and SEED=1 unless set
	@.make/install-packages test
	go test -v -count 1 -timeout 1h -exec $(CURDIR)/.make/as-root ./bench/faults -run UnderFaults -faults $(or $(FAULTS),550) -seed $(or $(SEED),1)

test-deploy: guests dist ## Check the package, the unit, the image and the manifests with real tools
	@.make/install-packages deploy
	@.make/install-runsc $(TOOLS)/bin
	@for check in $(DEPLOY_CHECKS); do echo "==> $$check" >&2; deploy/checks/$$check; done

lint: toolchain ## Run go vet, a macOS build, golangci-lint, tsc, mypy and shellcheck
	@.make/install-packages lint
	@.make/install-libraries $(TOOLS)
	@.make/install-tools $(TOOLS)/bin $(GOLANGCI_LINT)
	go vet ./...
	GOOS=darwin GOARCH=arm64 go build -o /dev/null ./cmd/warmpool
	golangci-lint run ./...
	tsc -p cmd/warmpool/internal/dashboard
	tsc -p .make
	$(TOOLS)/python/bin/mypy --strict --follow-untyped-imports --cache-dir $(TOOLS)/mypy $$(find * -name '*.py')
	shellcheck -x $$(grep -rlE '^#!.*sh$$' .ci .make deploy)

generate: toolchain ## Generate the API's code from its .proto files
	@.make/install-tools $(TOOLS)/bin $(GENERATORS)
	go generate ./...

clean: ## Remove what was built here
	rm -rf bin dist .tools

toolchain:
	@.make/install-go $(TOOLS)/go

# Naming a driver leaves trying KVM to the command that needs the answer.
guests: host build
	@bin/warmpool setup --driver qemu-emulated >/dev/null

host:
	@.make/install-packages run
