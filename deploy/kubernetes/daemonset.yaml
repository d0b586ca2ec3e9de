apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: warmpool
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: warmpool}
  # Two pods cannot share a node's state folder.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: warmpool}
    spec:
      nodeSelector: {kubernetes.io/os: linux, kubernetes.io/arch: amd64, warmpool: "true"}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Machines end with the pod: an hour to drain, then three minutes to end the leases that are left.
      terminationGracePeriodSeconds: 3780
      initContainers:
        # The node's cache hides the image's, which holds the guest kernel.
        - name: kernel
          image: warmpool
          command: [sh, -c, "rm -rf /cache/kernel && cp -a /var/cache/warmpool/kernel /cache/"]
          volumeMounts:
            - {name: cache, mountPath: /cache}
      containers:
        - name: warmpool
          image: warmpool
          args: [serve, --log-format, json]
          ports:
            - {name: api, containerPort: 7420}
            # It asks for no key, so the Service leaves it out.
            - {name: metrics, containerPort: 7421}
          # For /dev/kvm, namespaces, cgroups and loop devices.
          securityContext: {privileged: true}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          lifecycle:
            preStop:
              exec:
                command: [warmpool, drain, --timeout, 1h]
          startupProbe:
            httpGet: {path: /healthz, port: api, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, because a restart loses every lease. A service that does not answer cannot drain either.
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: HTTPS}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
            terminationGracePeriodSeconds: 30
          volumeMounts:
            - {name: config, mountPath: /etc/warmpool, readOnly: true}
            - {name: tls, mountPath: /etc/warmpool-tls, readOnly: true}
            - {name: state, mountPath: /var/lib/warmpool}
            - {name: cache, mountPath: /var/cache/warmpool}
      volumes:
        - name: config
          configMap: {name: warmpool}
        - name: tls
          secret: {secretName: warmpool-tls, defaultMode: 0400}
        - name: state
          hostPath: {path: /var/lib/warmpool, type: DirectoryOrCreate}
        - name: cache
          hostPath: {path: /var/cache/warmpool, type: DirectoryOrCreate}
