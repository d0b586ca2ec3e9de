# The nodes of ../kubernetes as one pool: kubectl apply -k deploy/kubernetes-pool
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: warmpool
resources: [../kubernetes]
configMapGenerator:
  - name: warmpool
    behavior: replace
    files: [warmpool.yaml]
    options: {disableNameSuffixHash: true}
patches:
  - path: service.yaml
  - path: daemonset.yaml
