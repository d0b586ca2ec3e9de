# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: warmpool
resources: [namespace.yaml, daemonset.yaml, service.yaml]
images:
  - name: warmpool
    newName: registry.example/warmpool # Where you pushed deploy/Dockerfile's image.
    newTag: latest
configMapGenerator:
  - name: warmpool
    files: [warmpool.yaml]
    # A new name would replace every pod, and so drain it. SIGHUP takes up a change without that.
    options: {disableNameSuffixHash: true}
