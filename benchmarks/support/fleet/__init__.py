"""A simulated fleet under real arrivals. It shares no logic with detection."""
