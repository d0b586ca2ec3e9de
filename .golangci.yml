version: "2"

run:
  timeout: 10m
  build-tags: [apispec, kvm, standin]

linters:
  default: standard
  enable:
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - dupword
    - durationcheck
    - errchkjson
    - errname
    - errorlint
    - exptostd
    - forbidigo
    - gocheckcompilerdirectives
    - gochecknoinits
    - gocognit
    - gocritic
    - intrange
    - makezero
    - mirror
    - modernize
    - nilnesserr
    - noctx
    - nolintlint
    - nosprintfhostport
    - predeclared
    - promlinter
    - reassign
    - revive
    - rowserrcheck
    - sloglint
    - thelper
    - unconvert
    - unparam
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    # Imports point one way: cmd → bench → lease/* → reset → proofs → pool.
    depguard:
      rules:
        pool:
          files: ["${base-path}/pool/**"]
          deny:
            - { pkg: github.com/warmpool/warmpool/proofs, desc: pool is below proofs }
            - { pkg: github.com/warmpool/warmpool/reset, desc: pool is below reset }
            - { pkg: github.com/warmpool/warmpool/lease, desc: pool knows nothing of leases }
            - { pkg: github.com/warmpool/warmpool/bench, desc: pool is below bench }
        proofs:
          files: ["${base-path}/proofs/**", "!$test"]
          deny:
            - { pkg: github.com/warmpool/warmpool/reset, desc: proofs is below reset }
            - { pkg: github.com/warmpool/warmpool/lease, desc: declare an interface for what a proof needs }
            - { pkg: github.com/warmpool/warmpool/bench, desc: proofs is below bench }
        reset:
          files: ["${base-path}/reset/**", "!$test"]
          deny:
            - { pkg: github.com/warmpool/warmpool/lease, desc: reset is below lease }
            - { pkg: github.com/warmpool/warmpool/bench, desc: reset is below bench }
        lease:
          files: ["${base-path}/lease/**"]
          deny:
            - { pkg: github.com/warmpool/warmpool/bench, desc: lease is below bench }
        drill:
          files: ["$all", "!${base-path}/lease/signoff/**", "!$test"]
          deny:
            - { pkg: github.com/warmpool/warmpool/reset/drill, desc: only the sign-off may leave a rung out }
        client:
          list-mode: lax
          files: ["${base-path}/lease/*.go", "${base-path}/lease/api/**", "!$test"]
          allow: [github.com/warmpool/warmpool/lease/api]
          deny:
            - { pkg: github.com/warmpool/warmpool, desc: the client library imports only lease/api }
        agent:
          list-mode: lax
          files:
            - "${base-path}/pool/guest/agent/**"
            - "${base-path}/pool/guest/drill/**"
            - "${base-path}/pool/guest/wire/**"
            - "${base-path}/pool/spawn/**"
            - "${base-path}/cmd/warmpool-agent/**"
            - "!$test"
          allow:
            - github.com/warmpool/warmpool/pool/guest/agent
            - github.com/warmpool/warmpool/pool/guest/drill
            - github.com/warmpool/warmpool/pool/guest/wire
            - github.com/warmpool/warmpool/pool/spawn
          deny:
            - { pkg: github.com/warmpool/warmpool, desc: the agent imports only wire and spawn }
    errcheck:
      exclude-functions:
        - (*text/tabwriter.Writer).Write
        - (net/http.ResponseWriter).Write
    forbidigo:
      analyze-types: true
      forbid:
        - { pattern: ^(print|println)$, msg: left over from debugging }
        - { pattern: ^slog\.(Default|SetDefault|Debug|Info|Warn|Error)$, msg: take a logger as a dependency }
        - { pattern: ^prometheus\.(MustRegister|Register|DefaultRegisterer)$, msg: take a registerer as a dependency }
        - { pattern: ^otel\.(Tracer|GetTracerProvider|SetTracerProvider)$, msg: take a tracer as a dependency }
    gocognit:
      min-complexity: 35
    govet:
      enable: [nilness, unusedwrite]
    nolintlint:
      require-explanation: true
      require-specific: true
    thelper:
      test: { begin: false }
      benchmark: { begin: false }
      tb: { begin: false }
    usetesting:
      # Clean-ups run after t.Context() has ended, and socket paths must be short.
      context-background: false
      os-mkdir-temp: false
  exclusions:
    warn-unused: false
    presets: [std-error-handling]
    rules:
      - { path: _test\.go$, linters: [errchkjson, gocognit, noctx, unparam] }
      # Each message's Tag only implements Message.
      - { path: ^pool/guest/wire/, linters: [revive], text: 'method \w+\.Tag should have comment' }

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/warmpool/warmpool]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
