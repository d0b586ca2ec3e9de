-- Stores a tenant, unless its stored version is as new.
local tenants, meta, events = unpack(KEYS)
local name, version, body, time, event = unpack(ARGV)
local old = redis.call('HGET', tenants, name)
if old == body then
  return 'ok'
elseif old and (cjson.decode(old).version or 0) >= tonumber(version) then
  return 'conflict'
end
evenIfFull()
redis.call('HSET', tenants, name, body)
redis.call('HSET', meta, 'revision', digits(microseconds()))
audit(events, meta, time, event)
return 'ok'
