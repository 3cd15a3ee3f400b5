# kubectl apply -k deploy/kubernetes, after the steps in docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hoplens
resources: [settings.yaml, worker.yaml, host.yaml, packets.yaml]
images:
  - {name: hoplens, newName: registry.example.com/hoplens, newTag: 0.1.0}
  - {name: hoplens-host, newName: registry.example.com/hoplens-host, newTag: 0.1.0}
