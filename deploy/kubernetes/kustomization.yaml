apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - front.yaml
  - workers.yaml
  - scaling.yaml  # needs KEDA, and a Prometheus that scrapes the front

# Point these at your registry.
images:
  - {name: headrace-front, newName: registry.example.com/headrace, newTag: front}
  - {name: headrace-gpu, newName: registry.example.com/headrace, newTag: gpu}

configMapGenerator:
  - name: headrace
    literals: [MODEL=Qwen/Qwen3-8B]
