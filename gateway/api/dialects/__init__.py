"""Each dialect decodes requests into jobs and encodes their events. None imports another."""
