"""The program around the shards: settings, commands, the engine, sources, sinks and the HTTP API."""
