version: v2
plugins:
  - local: protoc-gen-go
    out: .
    opt: module=github.com/warmpool/warmpool/lease/api
  - local: protoc-gen-connect-go
    out: .
    opt:
      - module=github.com/warmpool/warmpool/lease/api
      - package_suffix
      - simple
