apiVersion: v1
kind: Service
metadata:
  name: warmpool
spec:
  selector: {app.kubernetes.io/name: warmpool}
  ports:
    - {name: api, port: 7420, targetPort: api, appProtocol: https}
  # Each node's pool has its own leases and keys, so a caller must always reach the same one.
  internalTrafficPolicy: Local
  # A pod that drains is not ready, and its leases must still be used, renewed and released.
  publishNotReadyAddresses: true
