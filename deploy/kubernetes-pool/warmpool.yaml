listen: 0.0.0.0:7420
url: https://warmpool.warmpool.svc:7420
tls: {cert: /etc/warmpool-tls/tls.crt, key: /etc/warmpool-tls/tls.key}
metrics: {listen: "0.0.0.0:7421"}
store: redis://redis.warmpool.svc:6379 # Your Redis.
cluster: {key_file: /etc/warmpool-cluster/cluster.key}
# Keep these within the requests in ../kubernetes/daemonset.yaml, which are all that the scheduler knows of.
host: {cpus: 2, memory: 3GiB}
templates:
  default:
    image: builtin:busybox
