apiVersion: v1
kind: Namespace
metadata:
  name: warmpool
  labels:
    pod-security.kubernetes.io/enforce: privileged
