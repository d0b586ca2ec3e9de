# `warmpool config --config FILE` checks this file, and prints every setting with its default.
templates:
  default:
    image: builtin:busybox
    # Without KVM, name a driver: gvisor, or qemu-emulated to try things.
    driver: auto
