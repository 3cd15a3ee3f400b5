# kubectl apply -k deploy/kubernetes/mitigate, once deploy/kubernetes runs. See docs/mitigation.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hoplens
resources: [rights.yaml, deployment.yaml]
# The policy is read once, so a change of it must make a new pod. A generated name does that.
configMapGenerator:
  - {name: hoplens-policy, files: [policy.toml]}
images:
  - {name: hoplens, newName: registry.example.com/hoplens, newTag: 0.1.0}
