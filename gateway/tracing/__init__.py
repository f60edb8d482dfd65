"""OpenTelemetry spans. Only a server with --otlp-traces-endpoint imports this."""
