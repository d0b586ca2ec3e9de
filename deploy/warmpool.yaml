# `warmpool config --config FILE` checks this file, and prints every setting with its default.
# Prometheus needs no key here. On the service's own port, /metrics needs the admin key.
metrics: {listen: "127.0.0.1:7421"}
templates:
  default:
    image: builtin:busybox
    # Without KVM, name a driver: gvisor, or qemu-emulated to try things.
    driver: auto
