-- From now on a node's epochs up to ARGV[2] can neither begin nor prolong a lease of this tenant.
local field = 'fence:' .. ARGV[1]
if tonumber(ARGV[2]) > tonumber(redis.call('HGET', KEYS[1], field) or 0) then
  evenIfFull()
  redis.call('HSET', KEYS[1], field, ARGV[2])
end
return 'ok'
