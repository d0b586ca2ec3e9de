apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: warmpool
spec:
  template:
    spec:
      containers:
        - name: warmpool
          volumeMounts:
            - {name: cluster, mountPath: /etc/warmpool-cluster, readOnly: true}
      volumes:
        - name: cluster
          secret: {secretName: warmpool-cluster, defaultMode: 0400}
