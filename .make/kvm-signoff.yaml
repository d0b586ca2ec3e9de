# What test-kvm signs off. It checks behaviour, so the budget is one that an emulated host can keep.
templates:
  default:
    image: builtin:busybox
    budget: 1m
