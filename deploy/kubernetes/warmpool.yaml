listen: 0.0.0.0:7420
url: https://warmpool.warmpool.svc:7420
tls: {cert: /etc/warmpool-tls/tls.crt, key: /etc/warmpool-tls/tls.key}
metrics: {listen: "0.0.0.0:7421"}
# Keep these within the requests in daemonset.yaml, which are all that the scheduler knows of.
host: {cpus: 2, memory: 3GiB}
templates:
  default:
    image: builtin:busybox
