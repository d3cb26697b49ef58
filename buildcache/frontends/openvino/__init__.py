"""What a program compiles through OpenVINO's own API. An entry is the compiled model, exported."""
