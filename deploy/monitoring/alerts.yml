groups:
  - name: headrace
    rules:
      - alert: HeadraceDown
        expr: up{job="headrace"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The front at {{ $labels.instance }} does not answer, or refuses the key."

      - alert: HeadraceHasNoReplica
        # A front with no workers has no replica's series at all.
        expr: |
          sum by (instance, model_name) (vllm:num_requests_waiting)
          unless sum by (instance, model_name) (headrace_replica_ready) > 0
          unless sum by (instance, model_name) (headrace_model_on_standby) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.model_name }} is ready. Requests wait, up to --resume-timeout."

      - alert: HeadraceReplicaKeepsRestarting
        expr: increase(headrace_worker_deaths_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.engine }} of {{ $labels.model_name }} keeps dying. The log says why."

      - alert: HeadraceKeepsLosingWorkers
        # A remote worker that dies whole returns as a new one, with no death to its name.
        expr: changes(headrace_resumes_total[15m]) > 8
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.model_name }} keep going in mid-answer. Look at their machines and links."

      - alert: HeadraceRefusesRequests
        expr: sum by (instance, model_name) (rate(vllm:admission_rejections_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.model_name }} is full. Add replicas."

      - alert: HeadraceChatsWait
        expr: |
          histogram_quantile(0.95, sum by (instance, model_name, le) (
            rate(headrace_queue_wait_seconds_bucket{class="interactive"}[5m])
          )) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Chats wait over 2.5 s for a slot of {{ $labels.model_name }}. Add replicas."

      - alert: HeadraceAnswersFail
        expr: |
          sum by (instance, model_name) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
          / sum by (instance, model_name) (rate(vllm:request_success_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the answers of {{ $labels.model_name }} end with an error."

      - alert: HeadraceFrontIsFull
        expr: rate(process_cpu_seconds_total{job="headrace"}[5m]) > 0.85
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The front at {{ $labels.instance }} uses all of its core, so tokens come in bursts. Add a front."
