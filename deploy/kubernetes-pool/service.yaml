# Any node serves any lease, so callers go to ready pods only, wherever those are. A pod that drains
# is still reached by the others: they connect to the pod's own address, which they find in Redis.
apiVersion: v1
kind: Service
metadata:
  name: warmpool
spec:
  internalTrafficPolicy: Cluster
  publishNotReadyAddresses: false
