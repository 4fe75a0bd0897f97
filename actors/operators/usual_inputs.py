"""The side inputs that the built-in operators read."""

from routing.sides import SideInput

ROUTES = SideInput("routes", ("route_id",), ("speed_kmh",))
MAINTENANCE = SideInput("maintenance", ("route_id",), ("delay_minutes",))
PLACES = SideInput("places", ("name",), ("lat", "lon"))
