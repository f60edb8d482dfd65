apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: headrace-worker
spec:
  scaleTargetRef: {name: headrace-worker}
  minReplicaCount: 1  # until its first worker has joined, a front refuses requests
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600}  # a worker takes minutes to return
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # Running sequences count too, or workers that keep the queue empty would be removed.
        query: >-
          sum(headrace_queue_depth{job="headrace"})
          + (sum(vllm:num_requests_running{job="headrace"}) or vector(0))
        threshold: "128"  # for each worker; keep it below --max-num-seqs
